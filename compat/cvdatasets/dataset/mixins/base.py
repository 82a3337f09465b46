"""The common base of the mixins."""

from chainer.dataset import DatasetMixin


class BaseMixin(DatasetMixin):
    """Indexing by a number, a slice or a list calls `get_example`."""

    label_shift = 0  # the finetuner sets it on the class; the user's code applies it
