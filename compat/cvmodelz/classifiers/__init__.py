from cvfinetune.models import Classifier

__all__ = ["Classifier"]
