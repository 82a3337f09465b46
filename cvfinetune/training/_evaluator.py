"""Validation that averages over images."""

import chainer
from chainer.dataset import convert
from tqdm import tqdm

from cvfinetune import kernels
from cvfinetune._ranks import world
from cvfinetune._seeding import globals_restored
from cvfinetune.kernels import deferring_checks
from cvfinetune.optimizers import Means, observed


class Evaluator(chainer.training.extensions.Evaluator):
    """Chainer's evaluator, but a short last batch counts for no more than its images.

    If its loader deals batches among ranks, the result covers them all. It takes the
    arguments of Chainer's, and reports under `val/`.
    """

    default_name = "val"

    def evaluate(self) -> dict[str, float]:
        """The mean over all images of each metric that the target reports."""
        iterator = self.get_iterator("main")
        function = self.eval_func or self.get_target("main")
        if self.eval_hook:
            self.eval_hook(self)
        iterator.reset()
        batches = tqdm(
            iterator,
            "validation",
            getattr(iterator, "batches_per_epoch", None),
            leave=False,
            disable=None if self._progress_bar and world().is_first else True,  # None: on a tty
        )
        means = Means()
        with (
            chainer.no_backprop_mode(),
            kernels.fixed_weights(),
            globals_restored(),
            deferring_checks() as checks,
        ):
            for batch in batches:
                arrays = convert._call_converter(self.converter, batch, self.device)
                with observed() as observation:
                    if isinstance(arrays, dict):
                        function(**arrays)
                    else:
                        function(*arrays if isinstance(arrays, tuple) else [arrays])
                means.add(observation, len(batch))
        for number, raise_if_wrong in checks:
            raise_if_wrong(number.item())
        return means.result(world() if getattr(iterator, "n_ranks", 1) > 1 else None)
