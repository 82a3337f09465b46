"""Fine-tune pretrained image classifiers with Chainer and CuPy."""

__version__ = "1.0.0"
