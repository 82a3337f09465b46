"""Many runs at once: sweeps and folds, the table that compares them, and the rate finder."""

from cvfinetune.experiments._rate_finder import RateSweep, find_rate

__all__ = ["RateSweep", "find_rate"]
