"""What works out its own settings: `fit`, and the rate finder."""

from cvfinetune.auto._fit import Stopped, fit, run_fit
from cvfinetune.auto._rate_finder import RateSweep, find_rate

__all__ = ["RateSweep", "find_rate", "fit"]
