"""Weights and their meaning: read from any file that holds them, and put into a model."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import chainer
import numpy as np
import safetensors.numpy

from cvfinetune._storage import Archive, RunFolder, read_checkpoint, restore, state_of
from cvfinetune.errors import UserError, first_few
from cvfinetune.models._base import Arrays, Model, models_in
from cvfinetune.models._config import description_beside
from cvfinetune.preprocessing import Preprocessing

_logger = logging.getLogger(__name__)
_MODEL = "model/"


@dataclass
class Weights:
    """`arrays` have a classifier's keys, so the model's begin with `model/`."""

    source: str
    arrays: dict[str, np.ndarray]
    description: dict[str, Any]

    @classmethod
    def read(cls, path: str | Path) -> Self:
        """Open an npz or safetensors file, a checkpoint, or a run folder."""
        path = Path(path).expanduser()
        if path.is_dir():
            run = RunFolder(path)
            if run.all_checkpoints() or not run.final.exists():
                return cls.of_archive(path, read_checkpoint(path))
            path = run.final
        if not path.is_file():
            raise UserError(f"The weights file {path} does not exist.")
        if path.suffix == ".safetensors":
            return cls(str(path), _in_classifier(_read_safetensors(path)), description_beside(path))
        return cls.of_archive(path, Archive.read(path))

    @classmethod
    def of_archive(cls, source: str | Path, archive: Archive) -> Self:
        # A checkpoint lists where its weights are. Averaged ones come last, and win.
        arrays = {
            key.removeprefix(prefix): array
            for prefix in archive.meta.get("weights", [""])
            for key, array in archive.arrays.items()
            if key.startswith(prefix)
        }
        return cls(str(source), _in_classifier(arrays), archive.meta.get("model") or {})

    @property
    def model_arrays(self) -> dict[str, np.ndarray]:
        return {k.removeprefix(_MODEL): v for k, v in self.arrays.items() if k.startswith(_MODEL)}

    def load_into(self, target: chainer.Link, *, keep_head: bool) -> None:
        """Fill a model or a classifier. Without `keep_head`, its head stays as it is."""
        model = target if isinstance(target, Model) else target.model
        head = f"{model.clf_layer_name}/"
        arrays = dict(model.adapt_to(self.model_arrays))
        if not keep_head:
            arrays = {key: array for key, array in arrays.items() if not key.startswith(head)}
        elif f"{head}W" in arrays:
            model.reinitialize_clf(*arrays[f"{head}W"].shape[:2])
        self._check_fit(model, arrays, optional=() if keep_head else (head,))
        restore(model, arrays)
        if "preprocessing" in self.description:
            model.preprocessing = Preprocessing(**self.description["preprocessing"])
        if keep_head:
            model.class_names = self.description.get("class_names")
        self._load_extras(target, keep_head)

    def _check_fit(self, model: Model, arrays: Arrays, optional: tuple[str, ...]) -> None:
        shapes = {key: array.shape for key, array in state_of(model).items()}
        unborn = {path[1:] for path, param in model.namedparams() if param.array is None}
        needed = [key for key in shapes if not key.startswith(optional) and key[-2:] != "/N"]
        problems = {
            "missing": [key for key in needed if key not in arrays],
            "of another shape": [k for k in shapes if k in arrays and arrays[k].shape != shapes[k]],
            "unknown": [key for key in arrays if key not in shapes and key not in unborn],
            "not finite numbers": [key for key, array in arrays.items() if not _finite(array)],
        }
        if not any(problems.values()):
            return
        kind = self.description.get("model_type") or model.identify(arrays) or "no known model"
        found = "; ".join(
            f"{len(keys)} {problem} ({first_few(sorted(keys), 2)})"
            for problem, keys in problems.items()
            if keys
        )
        raise UserError(
            f"{self.source} holds weights of {kind}, which do not fit {model.model_type} "
            f"(--model_type). Tensors: {found}."
        )

    def _load_extras(self, target: chainer.Link, keep_head: bool) -> None:
        """What a subclass of the classifier keeps beside the model belongs with the head."""
        extras = {k: v for k, v in self.arrays.items() if not k.startswith(_MODEL)}
        missing: list[str] = []
        unused = sorted(extras)
        if keep_head and not isinstance(target, Model):
            missing, unused = restore(target, extras)
        if missing := [key for key in missing if not key.startswith(_MODEL)]:
            _logger.warning("Not in %s, so left as they are: %s", self.source, first_few(missing))
        if unused:
            _logger.warning("Not loaded from %s: %s", self.source, first_few(unused))


def describe(link: chainer.Link) -> dict[str, Any] | None:
    """The description of the model in a link, if it holds one of ours."""
    return next((model.description() for _, model in models_in(link)), None)


def save_weights(path: str | Path, link: chainer.Link, **meta: Any) -> None:
    Archive(state_of(link), {"kind": "weights", "model": describe(link), **meta}).write(Path(path))


def _finite(array: np.ndarray) -> bool:
    return array.dtype.kind in "biuf" and bool(np.isfinite(array).all())


def _in_classifier(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    if any(key.startswith(_MODEL) for key in arrays):
        return arrays
    return {_MODEL + key: array for key, array in arrays.items()}


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, OSError, TypeError) as error:
        raise UserError(f"{path} cannot be read as a safetensors file ({error}).") from error
