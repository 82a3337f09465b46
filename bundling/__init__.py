"""The build step that puts Chainer and cvargparse into our wheel. It is not installed."""
