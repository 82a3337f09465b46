from cvfinetune.models import ModelFactory, ResNet18, ResNet34, ResNet50, ResNet101, ResNet152

__all__ = ["ModelFactory", "ResNet18", "ResNet34", "ResNet50", "ResNet101", "ResNet152"]
