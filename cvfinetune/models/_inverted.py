"""Networks of inverted residual blocks, which EfficientNet and MobileNetV3 both are."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import chainer
import chainer.functions as F
import chainer.links as L

from cvfinetune import kernels
from cvfinetune.kernels import channels_first, channels_last, graph_if_needed
from cvfinetune.models._base import Arrays, Model, Stage
from cvfinetune.models._config import timm_config, timm_keywords
from cvfinetune.models._layout import AS_CONVOLUTION, Layout, Names, Stored, nested
from cvfinetune.models._parts import Row, multiple_of_8

# timm's names for the convolutions of each kind of block.
_CONVOLUTIONS = {
    "inverted": ("conv_pw", "conv_dw", "conv_pwl"),  # widen, depthwise, narrow
    "separable": ("conv_dw", "conv_pw"),  # depthwise, narrow
    "fused": ("conv_exp", "conv_pwl"),  # widen with the full kernel, narrow
    "plain": ("conv",),
}
_DEFAULTS = {"bn_eps": 1e-5, "bn_momentum": 0.1, "pad_type": ""}
TENSORFLOW = {"bn_eps": 1e-3, "pad_type": "same"}


class Blocks(NamedTuple):
    """A run of like blocks, before any scaling. Only a stage's first block has its stride."""

    kind: str
    count: int  # type: ignore[assignment]
    kernel: int
    stride: int
    expansion: float
    outputs: int
    excited: bool = False
    activation: str | None = None  # where it is not the network's
    skips: bool = True  # where the shapes allow it
    expands_from: int | None = None  # where that is not the number of its inputs


class Design(NamedTuple):
    """A network of a given width and depth.

    Attributes:
        width: The factor of the blocks' channels.
        depth: The factor of the number of blocks, or one for each stage.
        squeezed: The width inside an excitation, from a block's own and its expansion.
    """

    stages: Sequence[Sequence[Blocks]]
    stem: int
    top: int
    activation: str
    squeezed: Callable[[int, float], int]
    width: float = 1.0
    depth: float | tuple[float, ...] = 1.0
    gate: str = "sigmoid"
    squeezed_activation: str | None = None
    least_share: float = 0.9  # see `multiple_of_8`
    round_depth: Callable[[float], int] = math.ceil
    top_bias: bool = True
    arguments: Mapping[str, Any] = {}


def _deepened(runs: Sequence[Blocks], total: int) -> list[Blocks]:
    """Shares the stage's blocks among its runs, from the last, as timm does."""
    blocks, left = list[Blocks](), sum(run.count for run in runs)
    for run in reversed(runs):
        count = max(1, round(run.count / left * (total - len(blocks))))
        blocks, left = [run] * count + blocks, left - run.count
    return [blocks[0], *(block._replace(stride=1) for block in blocks[1:])]


class Units(chainer.Chain):
    """Convolutions conv1 and up, each with its normalisation bn1 and up."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__()
        self.settings, self.depth = dict(settings), 0

    def add(
        self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1
    ) -> None:
        self.depth += 1
        pad = 0 if stride > 1 and self.settings["pad_type"] == "same" else kernel // 2
        initial = chainer.initializers.Normal((2 * groups / (outputs * kernel**2)) ** 0.5)
        conv = L.Convolution2D(inputs, outputs, kernel, stride, pad, True, initial, groups=groups)
        decay, eps = 1 - self.settings["bn_momentum"], self.settings["bn_eps"]
        self.add_link(f"conv{self.depth}", conv)
        self.add_link(f"bn{self.depth}", L.BatchNormalization(outputs, decay, eps))

    def unit(self, n: int, x: Any, **options: Any) -> Any:
        conv = self[f"conv{n}"]
        if conv.stride[0] > 1 and not conv.pad[0]:
            x = _padded_as_tensorflow(x, conv.ksize, conv.stride[0])
        return kernels.conv_unit(x, conv, self[f"bn{n}"], **options)


def _padded_as_tensorflow(x: Any, kernel: int, stride: int) -> Any:
    """An odd row or column of padding goes at the far end."""
    totals = (max(kernel - (side - 1) % stride - 1, 0) for side in x.shape[2:])
    widths = [(0, 0), *((total // 2, total - total // 2) for total in totals), (0, 0)]
    with graph_if_needed([x]):
        return channels_first(F.pad(channels_last(x), widths, "constant"))


class Block(Units):
    drop_path = 0.0

    def __init__(self, inputs: int, block: Blocks, design: Design, settings: Mapping[str, Any]):
        super().__init__(settings)
        self.kind, self.activation = block.kind, block.activation or design.activation
        self.outputs = outputs = multiple_of_8(block.outputs * design.width, design.least_share)
        self.skips = block.skips and block.stride == 1 and inputs == outputs
        source = multiple_of_8(block.expands_from * design.width) if block.expands_from else inputs
        inner = inputs if block.kind == "separable" else multiple_of_8(source * block.expansion)
        window = block.kernel, block.stride
        if block.kind == "inverted":
            self.add(inputs, inner)
        if block.kind in ("inverted", "separable"):
            self.add(inner, inner, *window, groups=inner)
        else:
            self.add(inputs, outputs if block.kind == "plain" else inner, *window)
        if block.kind != "plain":
            self.add(inner, outputs)
        self.excitation = None
        if block.excited:
            self.excitation = design.squeezed_activation or self.activation, design.gate
            squeezed = design.squeezed(inner, block.expansion)
            with self.init_scope():
                self.squeeze, self.excite = L.Linear(inner, squeezed), L.Linear(squeezed, inner)

    def forward(self, x: Any) -> Any:
        y = x
        for n in range(1, self.depth + (self.kind == "plain")):
            y = self.unit(n, y, activation=self.activation)
        if self.kind == "plain":
            with graph_if_needed([x, y]):
                return (
                    kernels.drop_path(y, self.drop_path) + F.cast(x, y.dtype) if self.skips else y
                )
        if self.excitation:
            y = kernels.excitation_unit(y, self.squeeze, self.excite, *self.excitation)
        residual = x if self.skips else None
        return self.unit(self.depth, y, residual=residual, relu=False, drop=self.drop_path)

    def timm_names(self) -> Names:
        names: dict[str, str | Stored] = {
            "squeeze": Stored("se.conv_reduce", AS_CONVOLUTION),
            "excite": Stored("se.conv_expand", AS_CONVOLUTION),
        }
        for n, theirs in enumerate(_CONVOLUTIONS[self.kind], 1):
            names |= {f"conv{n}": theirs, f"bn{n}": f"bn{n}"}
        return names


class Single(Units):
    """One convolution, normalised and activated."""

    def __init__(self, *shape: int, activation: str, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self.activation = activation
        self.add(*shape)

    def forward(self, x: Any) -> Any:
        return self.unit(1, x, activation=self.activation)


class InvertedNetwork(Model):
    """The stages stem, and stage1 and up. A family adds those above them.

    Args:
        name: One of timm's, such as "efficientnet_b0".
        arguments: Those of timm's function that differ from the name's.
    """

    designs: ClassVar[Mapping[str, Design]]
    top_names: ClassVar[Names]
    size_multiple = 32

    def __init__(self, name: str, arguments: dict[str, Any]) -> None:
        super().__init__()
        design = self.designs[name]
        self._timm = name, arguments
        self._settings = settings = {**_DEFAULTS, **design.arguments, **arguments}
        self.stage_names = [f"stage{n + 1}" for n in range(len(design.stages))]
        depths = design.depth if isinstance(design.depth, tuple) else [design.depth] * 7
        inputs = design.stem
        self.add_link(
            "stem", Single(3, inputs, 3, 2, activation=design.activation, settings=settings)
        )
        for stage, runs, depth in zip(self.stage_names, design.stages, depths, strict=False):
            blocks = []
            for block in _deepened(
                runs, design.round_depth(sum(run.count for run in runs) * depth)
            ):
                blocks.append(Block(inputs, block, design, settings))
                inputs = blocks[-1].outputs
            self.add_link(stage, Row(blocks))
        self._width = inputs

    def stages(self) -> list[Stage]:
        return [Stage(name, self[name], (name,)) for name in ("stem", *self.stage_names)]

    def residual_blocks(self) -> list[chainer.Link]:
        return [block for name in self.stage_names for block in self[name].blocks() if block.skips]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> dict[str, Any] | None:
        if config.get("architecture") not in cls.designs:
            return None
        keywords = timm_keywords(config, _DEFAULTS)
        if keywords.get("pad_type", "") not in ("", "same"):
            raise NotImplementedError(f"pad_type {keywords['pad_type']}")
        return keywords

    def _layout(self) -> Layout:
        names = {"stem/conv1": "conv_stem", "stem/bn1": "bn1", "fc": "classifier", **self.top_names}
        for index, stage in enumerate(self.stage_names):
            for n, name in enumerate(self[stage].names):
                inside = self[stage][name].timm_names()
                names |= nested(f"{stage}/{name}", f"blocks.{index}.{n}", inside)
        return Layout(self, names)

    def adapt_to(self, arrays: Arrays) -> Arrays:
        return self._layout().ours(arrays)

    def to_library(self, arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
        return timm_config(*self._timm, self.pooling), self._layout().theirs(arrays)
