"""Says what to use in its place."""

raise ImportError(
    "chainer_addons.utils is left out since cvfinetune 1.0. "
    "For Sacred, use --sacred, and for images cvfinetune.data."
)
