"""EfficientNet, with its Lite, Edge, V2 and TinyNet lines, as timm builds and stores them."""

from collections.abc import Sequence
from typing import Any, ClassVar

import chainer.links as L

from cvfinetune import kernels
from cvfinetune.models._base import HEAD_INITIALIZER, Stage
from cvfinetune.models._families import CONFIGURED, Suggestion, register, suggest
from cvfinetune.models._inverted import TENSORFLOW, Blocks, Design, InvertedNetwork, Single
from cvfinetune.models._parts import multiple_of_8

_B0 = [
    Blocks("separable", 1, 3, 1, 1, 16, True),
    Blocks("inverted", 2, 3, 2, 6, 24, True),
    Blocks("inverted", 2, 5, 2, 6, 40, True),
    Blocks("inverted", 3, 3, 2, 6, 80, True),
    Blocks("inverted", 3, 5, 1, 6, 112, True),
    Blocks("inverted", 4, 5, 2, 6, 192, True),
    Blocks("inverted", 1, 3, 1, 6, 320, True),
]
_EDGE = [
    Blocks("fused", 1, 3, 1, 4, 24, skips=False, expands_from=24),
    Blocks("fused", 2, 3, 2, 8, 32),
    Blocks("fused", 4, 3, 2, 8, 48),
    Blocks("inverted", 5, 5, 2, 8, 96),
    Blocks("inverted", 4, 5, 1, 8, 144),
    Blocks("inverted", 2, 5, 2, 8, 192),
]
_FACTORS = {  # of the width and the depth
    "b0": (1.0, 1.0),
    "b1": (1.0, 1.1),
    "b2": (1.1, 1.2),
    "b3": (1.2, 1.4),
    "b4": (1.4, 1.8),
    "b5": (1.6, 2.2),
    "b6": (1.8, 2.6),
    "b7": (2.0, 3.1),
    "b8": (2.2, 3.6),
    "l2": (4.3, 5.3),
}
_EDGE_FACTORS = {"es": _FACTORS["b0"], "em": _FACTORS["b1"], "el": _FACTORS["b3"]}
_TINY_FACTORS = {
    "a": (1, 1.2),
    "b": (0.75, 1.1),
    "c": (0.54, 0.85),
    "d": (0.54, 0.695),
    "e": (0.51, 0.6),
}


def _v2(counts: Sequence[int], widths: Sequence[int]) -> list[Blocks]:
    """The sizes of V2 differ only in these."""
    stages = [
        ("plain", 1, 1),
        *[("fused", 2, 4)] * 2,
        *(
            ("inverted", stride, expansion)
            for stride, expansion in ((2, 4), (1, 6), (2, 6), (1, 6))
        ),
    ]
    return [
        Blocks(kind, count, 3, stride, expansion, width, excited=kind == "inverted")
        for (kind, stride, expansion), count, width in zip(stages, counts, widths, strict=False)
    ]


_V2_B0 = _v2([1, 2, 2, 3, 5, 8], [16, 32, 48, 96, 112, 192])
_V2_S = _v2([2, 4, 4, 6, 9, 15], [24, 48, 64, 128, 160, 256])
_V2_RW = [_V2_S[0]._replace(kind="fused"), *_V2_S[1:-1], _V2_S[-1]._replace(outputs=272)]
_V2_TEST = [*_v2([1] * 4, [16, 24, 32, 48]), Blocks("inverted", 1, 3, 2, 4, 64, True)]


def _squeezed(width: int, expansion: float) -> int:
    return round(width * (0.25 / expansion))


def _design(
    stages: list[Blocks],
    width: float = 1.0,
    depth: Any = 1.0,
    stem: int = 32,
    top: int = 1280,
    least_share: float = 0.9,
) -> Design:
    ends = (multiple_of_8(channels * width, least_share) for channels in (stem, top))
    design = Design([[run] for run in stages], *ends, "silu", _squeezed)  # type: ignore[call-arg, arg-type]
    return design._replace(width=width, depth=depth, least_share=least_share)


def _lite(width: float, depth: float) -> Design:
    """It keeps the stem, the top, and the depth of the outer stages."""
    stages = [run._replace(excited=False) for run in _B0]
    design = _design(stages, width, (1.0, *[depth] * 5, 1.0))
    return design._replace(stem=32, top=1280, activation="relu6")


def _tiny(width: float, depth: float) -> Design:
    rounded = {"round_depth": lambda count: max(round(count), 1)}
    return _design(_B0, width, depth)._replace(stem=32, top=1280, **rounded)  # type: ignore[arg-type]


_PORTED = {  # each is also there with tf_ before its name
    **{f"efficientnet_{size}": _design(_B0, *factors) for size, factors in _FACTORS.items()},
    **{f"efficientnet_lite{n}": _lite(*_FACTORS[f"b{n}"]) for n in range(5)},
    **{
        f"efficientnet_{size}": _design(_EDGE, *factors)._replace(activation="relu")
        for size, factors in _EDGE_FACTORS.items()
    },
    "efficientnetv2_s": _design(_V2_S, stem=24),
    "efficientnetv2_m": _design(
        _v2([3, 5, 5, 7, 14, 18, 5], [24, 48, 80, 160, 176, 304, 512]), stem=24
    ),
    "efficientnetv2_l": _design(_v2([4, 7, 7, 10, 19, 25, 7], [32, 64, 96, 192, 224, 384, 640])),
    "efficientnetv2_xl": _design(_v2([4, 8, 8, 16, 24, 32, 8], [32, 64, 96, 192, 256, 512, 640])),
}
_ONLY_PORTED = {
    f"efficientnetv2_b{n}": _design(_V2_B0, *_FACTORS[f"b{n}"], least_share=0) for n in range(4)
}


class EfficientNet(InvertedNetwork):
    """Stages: stem, stage1 and up, top, pool and fc."""

    designs: ClassVar = {
        **_PORTED,
        **{
            f"tf_{n}": d._replace(arguments=TENSORFLOW) for n, d in (_PORTED | _ONLY_PORTED).items()
        },
        **{f"efficientnet_{size}_pruned": _PORTED[f"efficientnet_{size}"] for size in ("es", "el")},
        **{f"tinynet_{size}": _tiny(*factors) for size, factors in _TINY_FACTORS.items()},
        "efficientnetv2_rw_t": _design(_V2_S, 0.8, 0.9, stem=24),
        "efficientnetv2_rw_s": _design(_V2_RW, stem=24, top=1792),
        "efficientnetv2_rw_m": _design(_V2_RW, 1.2, (*[1.2] * 4, 1.6, 1.6), stem=24, top=1792),
        "test_efficientnet": _design(_V2_TEST, stem=24, top=256, least_share=0),
    }
    top_names: ClassVar = {"top/conv1": "conv_head", "top/bn1": "bn2"}

    def __init__(
        self, n_classes: int = 1000, pooling: str = "g_avg", *, name: str, **arguments: Any
    ) -> None:
        super().__init__(name, arguments)
        design = self.designs[name]
        with self.init_scope():
            self.top = Single(
                self._width, design.top, activation=design.activation, settings=self._settings
            )
            self.fc = L.Linear(design.top, n_classes, initialW=HEAD_INITIALIZER)
        self.set_pooling(pooling)

    def stages(self) -> list[Stage]:
        return [
            *super().stages(),
            Stage("top", self.top, ("top",)),
            Stage("pool", self.global_pool, output="vector"),
            Stage("fc", lambda x: kernels.linear(x, self.fc), ("fc",), "vector"),
        ]


register("efficientnet", EfficientNet, CONFIGURED)
suggest(Suggestion("EfficientNet", "timm/efficientnet_b0.ra_in1k", 4, "Apache-2.0"))
