"""The build step that puts Chainer and its companions into our wheel. It is not installed."""
