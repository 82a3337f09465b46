"""A model with its preprocessing and class names, fed a batch at a time."""

import contextlib
import contextvars
import itertools
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from cvfinetune import kernels
from cvfinetune.data import decoding_threads, find_images, read_image
from cvfinetune.errors import UserError
from cvfinetune.inference import _evaluation
from cvfinetune.models import Model, infer
from cvfinetune.runs import Run

_logger = logging.getLogger(__name__)
_BATCH_PIXELS = 16 * 224 * 224
_MOST_IMAGES = 64


@dataclass(frozen=True)
class Prediction:
    """The likeliest classes of one image, best first. An image in memory has no `path`.

    It is `unsure` if the best class's probability is below the `min_confidence` asked for.
    """

    path: str | None
    labels: list[str]
    probabilities: list[float]
    unsure: bool = False

    @property
    def label(self) -> str:
        """The likeliest class."""
        return self.labels[0]

    @property
    def probability(self) -> float:
        """That of the likeliest class."""
        return self.probabilities[0]


class Predictor:
    """What `cvfinetune.load` returns. It also wraps a model that is in memory.

    Its methods take one image or any number: files, folders, PIL images and arrays of pixels.
    An array has the shape (H, W, 3) and values from 0 to 255.

    Attributes:
        model: The Chainer model.
        classifier: The classifier around it, if `load` was given a `classifier_cls`.

    Examples:
        >>> from cvfinetune.models import ModelFactory
        >>> model = ModelFactory.new("cvmodelz.ResNet18", n_classes=2, input_size=32)
        >>> model.class_names = ["cat", "dog"]
        >>> (prediction,) = Predictor(model).predict(Image.new("RGB", (64, 48)), top=2)
        >>> sorted(prediction.labels)
        ['cat', 'dog']
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.classifier: Any = None
        self._source = model.model_type
        self._run: Run | None = None
        self._has_head = True

    def __repr__(self) -> str:
        size, n_classes = self.model.preprocessing.size, len(self.class_names)
        return f"<Predictor: {self.model.model_type} at {size} px, {n_classes} classes>"

    @property
    def class_names(self) -> list[str]:
        """In the order of the head's rows. Weights that name no classes have the rows' numbers."""
        return list(self._named_rows().values()) if self._has_head else []

    def predict(
        self, images: Any, top: int = 1, *, skip_bad: bool = False, min_confidence: float = 0
    ) -> list[Prediction]:
        """One prediction for each image.

        Args:
            images: One or many. A folder is searched at any depth.
            top: The number of classes in each prediction.
            skip_bad: Whether an unreadable file is only logged, and has no prediction.
            min_confidence: The probability below which a prediction is `unsure`.
        """
        return list(self.stream(images, top, skip_bad=skip_bad, min_confidence=min_confidence))

    def stream(
        self, images: Any, top: int = 1, *, skip_bad: bool = False, min_confidence: float = 0
    ) -> Iterator[Prediction]:
        """As `predict`, but it holds only one batch at a time."""
        if top < 1:
            raise UserError(f"top must be at least 1, not {top}.")
        if not 0 <= min_confidence <= 1:
            raise UserError(f"min_confidence must be from 0 to 1, not {min_confidence}.")
        named = self._named_rows()
        rows, names = list(named), list(named.values())
        for image, logits in self._outputs(_each_image(images), skip_bad=skip_bad):
            # The rows that a label shift leaves unused are no answer, so the classes share it all.
            shares = _evaluation.softmax(logits[rows])
            best = np.argsort(-logits[rows], kind="stable")[:top]
            path = image if isinstance(image, str) else None
            unsure = bool(shares[best[0]] < min_confidence)
            yield Prediction(path, [names[n] for n in best], shares[best].tolist(), unsure)

    def embed(self, images: Any, layer_name: str | None = None) -> np.ndarray:
        """One row of features for each image: what the head reads, or the output of a stage."""
        layer_name = layer_name or self.model.feature_stage
        features = [row for _, row in self._outputs(_each_image(images), layer_name)]
        if not features:
            raise UserError("There are no images to embed.")
        return np.stack(features)

    def evaluate(
        self,
        photos: str | os.PathLike[str] | None = None,
        *,
        path_column: str | None = None,
        label_column: str | None = None,
        skip_bad: bool = False,
    ) -> _evaluation.Evaluation:
        """Score class folders or a CSV of path and label.

        Args:
            photos: By default those that the run was validated on.
            path_column: In a CSV, the header or number of the files' column.
            label_column: The same for the labels.
            skip_bad: Whether unreadable files are counted apart, and are no error.
        """
        rows = {name: row for row, name in self._named_rows().items()}
        source, run_skipped = _evaluation.data_of(self._run) if photos is None else (photos, False)
        columns = {"path_column": path_column, "label_column": label_column}
        split, listed = _evaluation.split_to_score(source, **columns)
        known, unknown = _evaluation.by_acquaintance(split, listed, rows)
        labels = {str(photo.path): photo.label for photo in known}
        paths = [str(photo.path) for photo in known]
        advice = " Replace it, or pass --skip_bad_images."
        outputs = self._outputs(paths, skip_bad=skip_bad or run_skipped, advice=advice)
        shown = tqdm(outputs, "scoring", len(paths), leave=False, disable=None)
        names = {row: name for name, row in rows.items()}
        outcomes = [_evaluation.judge(p, rows[labels[p]], logits, names) for p, logits in shown]
        if not outcomes:
            raise UserError(f"None of the photos in {split} can be read.")
        scored = {outcome.path for outcome in outcomes}
        return _evaluation.Evaluation(
            model=f"{self.model.model_type} at {self.model.preprocessing.size} px",
            weights=self._source,
            photos=split,
            class_names=list(rows),
            outcomes=outcomes,
            unknown=unknown,
            unreadable=[path for path in paths if path not in scored],
            log=self._run.log if self._run else [],
            trials=self._run.trials if self._run else [],
        )

    def export(self, path: str | os.PathLike[str]) -> float:
        """Write ONNX. Returns onnxruntime's largest deviation, over the largest logit."""
        self._named_rows()
        try:
            from cvfinetune.inference._export import export
        except ModuleNotFoundError as error:
            raise UserError(
                f'Export needs {error.name}. Install the extra: pip install ".[onnx]" in '
                "cvfinetune's checkout."
            ) from error
        return export(self.model, Path(path).expanduser())

    def _named_rows(self) -> dict[int, str]:
        if not self._has_head:
            raise UserError(f"{self._source} has no head, so it gives only features. Train one.")
        names = self.model.class_names or [str(row) for row in range(self.model.n_classes)]
        return {row: name for row, name in enumerate(names) if name is not None}

    def _outputs(
        self,
        images: Iterable[Any],
        layer_name: str | None = None,
        skip_bad: bool = False,
        advice: str = "",
    ) -> Iterator[tuple[Any, np.ndarray]]:
        """Each readable image with its output."""
        size = min(max(_BATCH_PIXELS // self.model.preprocessing.size**2, 1), _MOST_IMAGES)
        images = iter(images)
        # In a context of its own, the promise does not reach the code that runs between yields.
        context, promise = contextvars.copy_context(), contextlib.ExitStack()
        context.run(promise.enter_context, kernels.fixed_weights())
        with decoding_threads() as threads:
            try:
                while batch := list(itertools.islice(images, size)):
                    ready = []
                    for image, x in zip(batch, threads.map(self._prepare, batch), strict=True):
                        if not isinstance(x, UserError):
                            ready.append((image, x))
                        elif skip_bad:
                            _logger.warning("%s", x)
                        else:
                            raise UserError(f"{x}{advice}") from x
                    if ready:
                        readable, inputs = zip(*ready, strict=True)
                        outputs = context.run(infer, self.model, np.stack(inputs), layer_name)
                        yield from zip(readable, outputs, strict=True)
            finally:
                context.run(promise.close)

    def _prepare(self, image: Any) -> np.ndarray | UserError:
        if isinstance(image, str):
            try:
                image = read_image(image, self.model.preprocessing.min_side)
            except UserError as error:
                return error
        return self.model.prepare(image)


def _each_image(images: Any) -> Iterator[Any]:
    if isinstance(images, str | os.PathLike):
        yield from find_images(images)
    elif isinstance(images, Image.Image):
        images.load()  # here, since one that is given twice cannot load in two threads
        yield images
    elif isinstance(images, np.ndarray) and images.ndim != 4 and images.dtype.kind in "biuf":
        yield _in_bytes_range(images)
    elif isinstance(images, Iterable) and not isinstance(images, bytes):
        for image in images:
            yield from _each_image(image)
    else:
        raise UserError(f"Give paths, PIL images or arrays, not {type(images).__name__}.")


def _in_bytes_range(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype.kind in "bf" and pixels.size:
        if not pixels.min() >= 0:
            raise UserError(
                "An array holds pixels from 0 to 255, or floats from 0 to 1, and this one has "
                f"{pixels.min():.3g}. Give the image as it was before any preprocessing."
            )
        if pixels.max() <= 1:
            return pixels * 255.0
    return pixels
