"""Vision transformers: ViT and DINOv2."""

import functools
from typing import Any, ClassVar

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np

from cvfinetune import kernels
from cvfinetune.errors import UserError
from cvfinetune.kernels import graph_if_needed, kept_for, needs_gradient, resample_grid
from cvfinetune.models._base import HEAD_INITIALIZER, Arrays, Model, Stage
from cvfinetune.models._families import CONFIGURED, register
from cvfinetune.models._vit_layouts import shape_in, with_our_paths

_PATCH_MEAN_WEIGHT = 0.3  # DINOv2's class token tells more than the mean of its patches


class _Uniform(chainer.Initializer):
    """A deviation of 0.02, seeded by np.random. Chainer's Normal would take seconds for ViT-B."""

    def __call__(self, array: Any) -> None:
        values = np.random.default_rng(np.random.randint(2**31)).random(array.shape, np.float32)
        values -= 0.5
        values *= 0.02 * 12**0.5
        chainer.backend.copyto(array, values.astype(array.dtype, copy=False))


class _Learned(chainer.Link):
    """One parameter. Named as a bias or as a norm's scale, it is spared weight decay."""

    def __init__(self, name: str, initial: Any, *shape: int) -> None:
        super().__init__()
        self.add_param(name, shape, initializer=initial)


class _Embedding(chainer.Chain):
    """Images to tokens of shape (N, 1 + patches, width), the class token first."""

    def __init__(self, width: int, patch: int, grid: int) -> None:
        super().__init__()
        self.patch, self.grid = patch, grid
        with self.init_scope():
            self.patches = L.Convolution2D(3, width, patch, patch, initialW=_Uniform())
            self.token = _Learned("b", _Uniform(), width)
            self.positions = _Learned("b", _Uniform(), 1 + grid * grid, width)

    def forward(self, x: Any) -> Any:
        if min(x.shape[2:]) < self.patch:
            raise UserError(f"--input_size must be at least one patch, {self.patch} px.")
        with graph_if_needed([x], self):
            patches = kernels.conv_unit(x, self.patches, relu=False)
            n, width, rows, columns = patches.shape
            patches = F.reshape(F.transpose(patches, (0, 2, 3, 1)), (n, rows * columns, width))
            token, positions = self._additions(rows, columns)
            return F.concat([F.broadcast_to(token, (n, 1, width)), patches + positions])

    def _additions(self, rows: int, columns: int) -> tuple[Any, Any]:
        """The class token with its position, and the positions of the patches."""
        kept = None if needs_gradient(*self.params()) else kept_for(self)
        kept = {} if kept is None else kept
        if (rows, columns) not in kept:
            first, rest = F.split_axis(self.positions.b, [1], axis=0)
            kept[rows, columns] = first + self.token.b, self._resampled(rest, rows, columns)
        return kept[rows, columns]

    def _resampled(self, positions: Any, rows: int, columns: int) -> Any:
        """The learned grid keeps its size, so that one set of weights serves every input size."""
        grid = self.grid
        if (rows, columns) == (grid, grid):
            return positions
        return resample_grid(positions, _bicubic(grid, rows), _bicubic(grid, columns))


@functools.lru_cache
def _bicubic(old: int, new: int) -> np.ndarray:
    """The matrix that resamples one axis as transformers does: Keys' kernel with a = -0.75."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    t, a = np.abs(centres - taps), -0.75
    weights = np.where(t <= 1, ((a + 2) * t - a - 3) * t * t + 1, a * (((t - 5) * t + 8) * t - 4))
    matrix = np.zeros((new, old))
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), weights)
    return matrix


class _Block(chainer.Chain):
    def __init__(
        self, width: int, hidden: int, heads: int, eps: float, bias: bool, gated: bool, scaled: bool
    ) -> None:
        super().__init__()
        self.heads, self.gated = heads, gated
        linear = functools.partial(L.Linear, initialW=_Uniform())
        with self.init_scope():
            self.norm1, self.norm2 = (L.LayerNormalization(width, eps) for _ in range(2))
            self.qkv = linear(width, 3 * width, nobias=not bias)
            self.out = linear(width, width)
            self.up = linear(width, 2 * hidden if self.gated else hidden)
            self.down = linear(hidden, width)
            self.scale1, self.scale2 = (
                _Learned("gamma", 1, width) if scaled else None for _ in range(2)
            )

    def forward(self, x: Any) -> Any:
        scale1, scale2 = (getattr(link, "gamma", None) for link in (self.scale1, self.scale2))
        x = kernels.attention_unit(x, self.norm1, self.qkv, self.out, self.heads, scale1)
        return kernels.mlp_unit(x, self.norm2, self.up, self.down, scale2, gated=self.gated)


class VisionTransformer(Model):
    """Stages: embed, block01 and up, norm, pool and fc.

    Args:
        hidden: The width inside the MLP, which with `gated` is a SwiGLU.
        grid: The patches along a side for which positions are learned.
        pool_patches: Whether the head reads the patch tokens' mean beside the class token.
    """

    num_prefix_tokens = 1
    attention_layers = ("qkv", "out")
    config_types: ClassVar = {
        "vit": {"resample": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3},
        "dinov2": {"size": 256, "crop_size": 224, "do_center_crop": True},
    }

    def __init__(
        self,
        n_classes: int = 1000,
        *,
        width: int,
        depth: int,
        heads: int,
        hidden: int,
        patch: int,
        grid: int,
        eps: float = 1e-6,
        qkv_bias: bool = True,
        gated: bool = False,
        layer_scale: bool = False,
        pool_patches: bool = False,
    ) -> None:
        super().__init__()
        self.size_multiple, self._pools_patches = patch, pool_patches
        if pool_patches:
            self.feature_weights = np.repeat([1, _PATCH_MEAN_WEIGHT], width)
        # Two digits, since a keyword is a part of a path, and block1 would also mean block10.
        self.block_names = [f"block{n + 1:02}" for n in range(depth)]
        with self.init_scope():
            self.embed = _Embedding(width, patch, grid)
            for name in self.block_names:
                setattr(self, name, _Block(width, hidden, heads, eps, qkv_bias, gated, layer_scale))
            self.norm = L.LayerNormalization(width, eps)
            self.fc = L.Linear(width * (1 + pool_patches), n_classes, initialW=HEAD_INITIALIZER)

    def stages(self) -> list[Stage]:
        return [
            *(Stage(name, self[name], (name,), "tokens") for name in ("embed", *self.block_names)),
            Stage("norm", lambda x: kernels.layer_norm(x, self.norm), ("norm",), "tokens"),
            Stage("pool", self._pool, output="vector"),
            Stage("fc", lambda x: kernels.linear(x, self.fc), ("fc",), "vector"),
        ]

    def _pool(self, tokens: Any) -> Any:
        with graph_if_needed([tokens]):
            token, patches = F.split_axis(tokens, [1], axis=1)
            token = F.squeeze(token, 1)
            return F.concat([token, F.mean(patches, 1)]) if self._pools_patches else token

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> dict[str, Any] | None:
        return shape_in(config)

    def adapt_to(self, arrays: Arrays) -> Arrays:
        return with_our_paths(arrays)


register("transformer", VisionTransformer, CONFIGURED)
