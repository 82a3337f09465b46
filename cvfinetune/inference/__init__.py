"""A trained model put to use: predictions, features, scores and ONNX."""

from cvfinetune.inference._evaluation import (
    NO_CLASS,
    Evaluation,
    by_acquaintance,
    judge,
    percent,
    split_to_score,
)
from cvfinetune.inference._loading import load
from cvfinetune.inference._predictor import Prediction, Predictor

__all__ = ["Evaluation", "Prediction", "Predictor", "load"]
