"""What every model is: a list of named stages that ends in a linear head."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import chainer
import chainer.functions as F
import numpy as np

from cvfinetune import kernels
from cvfinetune.errors import UserError, nearest
from cvfinetune.preprocessing import Preprocessing
from cvfinetune.tasks import Classification, Task

Arrays = Mapping[str, np.ndarray]
HEAD_INITIALIZER = chainer.initializers.Normal(0.01)
# Over a whole map there is no padding, which is all that sets the three averages apart.
_POOLINGS = ("g_avg", "avg", "tf_avg", "max")
PRETRAINED_POOLING = "pretrained"  # for a model that has more than one of its own
_MAXIMUM_WEIGHT = 0.5
_OUTPUTS = ("map", "tokens", "vector")


@dataclasses.dataclass(frozen=True)
class Stage:
    """One step of a model's forward pass.

    Attributes:
        name: What `layer_name`, layer decay and the feature cache call it.
        run: A function from the previous stage's output to this one's.
        links: The paths, from the model, of the links that it uses.
        output: What it gives: a "map" of shape (N, C, H, W), "tokens" of shape (N, T, C), or a
            "vector" of shape (N, C).
    """

    name: str
    run: Callable[[Any], Any]
    links: tuple[str, ...] = ()
    output: str = "map"

    def __post_init__(self) -> None:
        if self.output not in _OUTPUTS:
            raise UserError(f"A stage gives no {self.output!r}. {nearest(self.output, _OUTPUTS)}")


class Model(chainer.Chain):
    """Base of all models. A subclass builds its links and lists them in `stages`.

    Its constructor takes `n_classes`, and the last stage's one link, an `L.Linear`, is the head.
    The class attributes say what the rest of the package needs to know of a family.

    Attributes:
        preprocessing: How an image becomes its input. Weights bring their own.
        class_names: By row of the head, with None for a row that no class has.
        task: What the head's rows mean: one label for a photo, several, or numbers.
        with_maximum: Whether the head also reads each channel's maximum. See `set_maximum`.

    Examples:
        >>> import chainer.links as L
        >>> class Colours(Model):
        ...     def __init__(self, n_classes=1000):
        ...         super().__init__()
        ...         with self.init_scope():
        ...             self.fc = L.Linear(3, n_classes)
        ...     def stages(self):
        ...         return [
        ...             Stage("pool", self.global_pool, output="vector"),
        ...             Stage("fc", self.fc, ("fc",), "vector"),
        ...         ]
        >>> Colours(5)(np.zeros((2, 3, 8, 8), np.float32)).shape
        (2, 5)
    """

    hub_id: ClassVar[str | None] = None
    """The Hugging Face repository with its ImageNet weights."""

    input_sizes: ClassVar[tuple[int, int]] = (224, 448)
    """What `infer` and `infer_big` stand for."""

    min_size: int = 0
    """The shortest image side that it takes, where it has a limit."""

    size_multiple: int = 8
    """The step between the input sizes that suit it, such as a transformer's patch."""

    num_prefix_tokens: int = 0
    """The tokens that come before the patches', such as a class token. They are never dropped."""

    attention_layers: ClassVar[tuple[str, ...]] = ()
    """The names of its attention's linear links, which `--lora` adapts by default."""

    pooling_weights: Any = 1.0
    """How far a solved head is to trust what its pooling gives: a number, or one for each."""

    with_maximum = False

    config_types: ClassVar[Mapping[str, dict[str, Any]]] = {}
    """Each `model_type` of transformers that it reads, with its usual preprocessor_config.json."""

    def __init__(self) -> None:
        super().__init__()
        self.model_type = type(self).__name__
        self.variant: str | None = None
        self.pooling = "g_avg"
        self.preprocessing = Preprocessing(size=self.input_sizes[0])
        self.task: Task = Classification()
        self.class_names: list[str | None] | None = None  # by row; None where no class has it

    def stages(self) -> list[Stage]:
        """The forward pass, from the images to the logits."""
        raise NotImplementedError(f"{type(self).__name__} must list its stages.")

    def forward(self, x: Any, layer_name: str | None = None, *, start: str | None = None) -> Any:
        """Run the stages from `start` to `layer_name`, both included.

        By default all run, from images of shape (N, 3, H, W) to logits of shape (N, n_classes).
        """
        stages = self.stages()
        first = 0 if start is None else self.stage_index(start)
        last = len(stages) - 1 if layer_name is None else self.stage_index(layer_name)
        if first > last:
            raise UserError(f"The stage {start!r} comes after {layer_name!r}.")
        if first == 0 and self.min_size and min(x.shape[2:]) < self.min_size:
            raise UserError(
                f"{self.model_type} needs images of at least {self.min_size} px, not "
                f"{min(x.shape[2:])} (--input_size)."
            )
        for stage in stages[first : last + 1]:
            x = stage.run(x)
        return x

    def stage_index(self, name: str) -> int:
        """A stage's place in `stages`."""
        names = [stage.name for stage in self.stages()]
        if name not in names:
            raise UserError(f"{self.model_type} has no stage {name!r}. {nearest(name, names)}")
        return names.index(name)

    def stage_after(self, name: str) -> str | None:
        """The stage that reads this one's output."""
        return next((stage.name for stage in self.stages()[self.stage_index(name) + 1 :]), None)

    def global_pool(self, x: Any) -> Any:
        """A stage that gives one number for each channel, in the way that `set_pooling` chose."""
        pooled = _maxima(x) if self.pooling == "max" else kernels.global_average_pool(x)
        return F.concat([pooled, _maxima(x)]) if self.with_maximum else pooled

    @property
    def maximum_width(self) -> int:
        """How many features `set_maximum` adds. 0 if the head does not read the pooling itself."""
        if self.stages()[-2].run != self.global_pool or self.pooling == "max":
            return 0
        return (self.clf_layer.in_size or 0) // (1 + self.with_maximum)

    @property
    def feature_weights(self) -> Any:
        """`pooling_weights`, and then those of the maxima if the head reads them."""
        if not self.with_maximum:
            return self.pooling_weights
        own = np.broadcast_to(self.pooling_weights, self.clf_layer.in_size - self.maximum_width)
        return np.r_[own, np.full(self.maximum_width, _MAXIMUM_WEIGHT)]

    def set_maximum(self, wanted: bool) -> None:
        """Let a fresh head read each channel's maximum over the image, after the usual pooling.

        A mean hides a small region, such as a lesion or a crack, and a maximum does not.
        """
        if wanted == self.with_maximum:
            return
        if not (width := self.maximum_width):
            raise UserError(f"The head of {self.model_type} cannot read a maximum.")
        names, n_features = self.class_names, self.clf_layer.in_size
        self.reinitialize_clf(self.n_classes, n_features + (width if wanted else -width))
        self.with_maximum, self.class_names = wanted, names

    def set_pooling(self, name: str) -> None:
        """Choose the pooling before the head: "max", or "g_avg", "avg" or "tf_avg" for the mean.

        "pretrained" keeps the one that came with the weights.
        """
        if name == PRETRAINED_POOLING:
            return
        if name not in _POOLINGS:
            hint = nearest(name, [*_POOLINGS, PRETRAINED_POOLING])
            raise UserError(f"There is no pooling {name!r} (--pooling). {hint}")
        if name != "g_avg" and all(stage.run != self.global_pool for stage in self.stages()):
            raise UserError(f"{self.model_type} has no pooling for --pooling {name} to replace.")
        self.pooling = name

    def use_plain_head(self) -> None:
        """Pool as the classifier of its library does, so that it can go back there.

        Most models do so anyway. The others need a fresh head after this.
        """

    def residual_blocks(self) -> list[chainer.Link]:
        """Lowest first. Each drops its branches with the chance in its attribute `drop_path`."""
        return []

    def set_drop_path(self, rate: float) -> None:
        """Stochastic depth: in training, an image skips the last block with the chance `rate`.

        The chance falls evenly to none at the first block.
        """
        if not 0 <= rate < 1:
            raise UserError(f"--drop_path must be at least 0 and below 1, not {rate}.")
        blocks = self.residual_blocks()
        if rate and not blocks:
            raise UserError(f"{self.model_type} has no residual blocks for --drop_path to skip.")
        for block, chance in zip(blocks[::-1], np.linspace(rate, 0, len(blocks)), strict=True):
            block.drop_path = float(chance)

    def prepare(self, image: Any, size: Any = None) -> np.ndarray:
        """An image as these weights expect it: float32 of shape (3, height, width)."""
        return self.preprocessing(image, size)

    @property
    def feature_stage(self) -> str:
        """The stage whose output the head reads."""
        return self.stages()[-2].name

    @property
    def clf_layer_name(self) -> str:
        """The head's path."""
        return self.stages()[-1].links[0]

    @property
    def clf_layer(self) -> chainer.Link:
        """The head."""
        link = self
        for name in self.clf_layer_name.split("/"):
            link = link[name]
        return link

    @property
    def n_classes(self) -> int:
        """The number of the head's rows."""
        return self.clf_layer.out_size

    def reinitialize_clf(self, n_classes: int, feat_size: int | None = None) -> None:
        """Give the head `n_classes` fresh rows."""
        head = self.clf_layer
        head.out_size, head.in_size = n_classes, feat_size or head.in_size
        head.cleargrads()
        head.W.initializer = HEAD_INITIALIZER
        if head.in_size:  # otherwise Chainer finds it at the first call
            head.W.array = None
            head.W.initialize((n_classes, head.in_size))
        if head.b is not None:
            head.b.array = None
            head.b.initialize((n_classes,))
        self.class_names = None

    @classmethod
    def published_weights(cls) -> Path | None:
        """The file with its ImageNet weights, for a model that has them elsewhere than the hub."""
        return None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> dict[str, Any] | None:
        """The constructor's keywords for a config.json, or None if it is another family's.

        They are stored with the weights, so they must be plain JSON. Raise NotImplementedError
        with a setting that the family cannot follow.
        """
        return None

    def adapt_to(self, arrays: Arrays) -> Arrays:
        """Become the variant that a file's arrays belong to, and return them under our paths."""
        return arrays

    def to_library(self, arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
        """The reverse of `from_config` and `adapt_to`: a config.json, and arrays under its keys.

        Raise NotImplementedError with a part of the head that the library cannot express.
        """
        raise UserError(
            f"This {self.model_type} came from neither timm nor transformers, so it cannot go "
            "back there. ONNX can hold it: export without --format hub."
        )

    @classmethod
    def identify(cls, arrays: Arrays) -> str | None:
        """The architecture of a file's arrays, if it is of this family. For error messages."""
        return None

    def description(self) -> dict[str, Any]:
        """What is stored beside the weights, so that a file alone is enough to predict."""
        return {
            "model_type": self.model_type,
            "variant": self.variant,
            "pooling": self.pooling,
            "preprocessing": dataclasses.asdict(self.preprocessing),
            "class_names": self.class_names,
            **({"with_maximum": True} if self.with_maximum else {}),
            **self.task.description(),
        }


def _maxima(x: Any) -> Any:
    return F.cast(F.reshape(kernels.max_pool(x, x.shape[2:], 1), x.shape[:2]), np.float32)


def infer(
    model: Model, x: np.ndarray, layer_name: str | None = None, start: str | None = None
) -> np.ndarray:
    """The model's output as in validation, from the host and back to it."""
    outputs = infer_on_device(model, model.device.send(x), layer_name, start)
    return np.array(chainer.backend.CpuDevice().send(outputs))


def infer_on_device(model: Model, x: Any, layer_name: str | None, start: str | None) -> Any:
    stages = {"start": start} if start else {}  # a subclass's own `forward` may not take it
    with (
        chainer.using_device(model.device),
        chainer.using_config("train", False),
        chainer.no_backprop_mode(),
    ):
        return chainer.as_array(model(x, layer_name, **stages))


def models_in(link: chainer.Link) -> list[tuple[str, Model]]:
    """The models at or below a link, each with its path, which ends in a slash."""
    found = link.namedlinks()
    return [(path.rstrip("/") + "/", child) for path, child in found if isinstance(child, Model)]
