"""Says what to use in its place."""

raise ImportError(
    "chainer_addons.dataset is left out since cvfinetune 1.0. "
    "Use cvfinetune.data.Loader, and tqdm for a progress bar."
)
