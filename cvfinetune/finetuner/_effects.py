"""Options that the parts of a run would leave without effect."""

import logging
from typing import Any

import numpy as np

from cvfinetune.errors import UserError
from cvfinetune.kernels import gains_from_mixed
from cvfinetune.options import JITTERS, Options

_logger = logging.getLogger(__name__)


def check_loss_options(options: Options, clf: Any, loss: Any) -> None:
    if getattr(clf, "loss_func", None) is not loss:
        for name in options.changed("label_smoothing", "class_weights", "l1_loss"):
            raise UserError(f"--{name} has no effect on a classifier with its own loss_func.")
    if (options.mixup or options.cutmix) and not getattr(clf, "takes_mixed_labels", False):
        raise UserError(
            f"--mixup and --cutmix make labels into rows of probabilities, which "
            f"{type(clf).__name__} may not take. If it can, set takes_mixed_labels."
        )


def suggest_precision(options: Options, device: Any) -> None:
    trains_on_gpu = device.xp is not np and not options.only_eval
    if trains_on_gpu and not options.given("precision") and gains_from_mixed(device.device.id):
        _logger.info("This card trains much faster with --precision mixed.")


def check_data_options(options: Options, model: Any, own_dataset: Any, keeps_head: bool) -> None:
    """`own_dataset` is the class of a script's own, or None."""

    def warn(reason: str, *names: str) -> None:
        for name in names:
            _logger.warning("--%s has no effect %s.", name, reason)

    if options.legacy_mirror and options.swap_channels:
        warn("with --swap_channels, under which 0.12 did not mirror", "legacy_mirror")
    if own_dataset:
        unused = options.changed("augmentations", *JITTERS)
        warn(f"unless {own_dataset.__name__} acts on it", *unused)
        return
    if options.changed("parts"):
        raise UserError(
            f"The built-in dataset has whole images only. For the parts {options.parts!r}, give "
            "the finetuner a dataset_cls, as examples/parts.py does. Otherwise use GLOBAL."
        )
    if "color_jitter" not in options.augmentations:
        warn("without color_jitter in --augmentations", *options.changed(*JITTERS))
    if options.cache_features and options.cache_views == 1 and options.augmentations:
        warn("with --cache_features, unless --cache_views is 2 or more", "augmentations")
    if options.label_shift > 1 and not keeps_head:
        warn("on the built-in dataset, whose head has one row for each class", "label_shift")
    if options.part_input_size != model.input_sizes[0]:
        warn("on the built-in dataset, which has no parts", "part_input_size")
