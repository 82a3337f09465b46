"""Says what to use in its place."""

raise ImportError(
    "chainer_addons.models is left out since cvfinetune 1.0. "
    "Use cvfinetune.models, whose models have their own `prepare`."
)
