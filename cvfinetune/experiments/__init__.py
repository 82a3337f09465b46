"""Many runs at once: sweeps and folds, the table that compares them, and the rate finder."""

from cvfinetune.experiments._comparison import Comparison, compare
from cvfinetune.experiments._rate_finder import RateSweep, find_rate
from cvfinetune.experiments._rows import Row, Score
from cvfinetune.experiments._sweep import DEFAULT_FOLDER, sweep

__all__ = ["Comparison", "RateSweep", "Row", "Score", "compare", "find_rate", "sweep"]
