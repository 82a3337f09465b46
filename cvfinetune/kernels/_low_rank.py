"""A linear layer with a low-rank adapter, as in LoRA."""

from typing import Any

import chainer
import chainer.functions as F

from cvfinetune.kernels import _half
from cvfinetune.kernels._accelerate import Linear
from cvfinetune.kernels._backends import backend_for
from cvfinetune.kernels._fixed_weights import kept_for
from cvfinetune.kernels._nodes import Arrays, needs_gradient
from cvfinetune.kernels._protocol import Array
from cvfinetune.kernels._replays import is_hooked
from cvfinetune.kernels._rounded import outline
from cvfinetune.kernels._transformer_nodes import Projection


def is_adapter(path: str) -> bool:
    return path.rpartition("/")[2] in ("lora_A", "lora_B")


class AdaptedLinear(Linear):
    """An `L.Linear` whose weight is W + lora_B @ lora_A."""

    def forward(self, x: Any, n_batch_axes: int = 1) -> chainer.Variable:
        rows = F.reshape(_half.widen(x), (-1, self.W.shape[1]))
        if (y := self._fused(rows, None, None, narrow=False)) is None:
            y = super().forward(rows) + F.linear(F.linear(rows, self.lora_A), self.lora_B)
        return _half.like(F.reshape(y, (*x.shape[:n_batch_axes], len(self.W))), x)

    def project(self, x: Any, scale: Any, residual: Any) -> chainer.Variable | None:
        """scale * self(x) + residual in one node, or None where that would not do."""
        return None if is_hooked(self) else self._fused(x, scale, residual, narrow=residual is None)

    def _fused(self, x: Any, scale: Any, residual: Any, narrow: bool) -> chainer.Variable | None:
        w, b, up = self.W, self.b, self.lora_B
        backend = backend_for("project", *map(outline, (x, w, b, scale, residual)))
        if backend is None:
            return None
        is_trained = needs_gradient(scale, *self.params())
        kept = None if is_trained else kept_for(self, id(scale))
        if kept:
            w, b, up = kept["scaled"]
        elif scale is not None:  # the weights are smaller than the tokens
            column = F.reshape(scale, (-1, 1))
            w, b, up = w * column, None if b is None else b * scale, up * column
        if kept is not None:
            kept["scaled"] = w, b, up
        node = _AdaptedProjection(backend, kept, narrow)
        return node.run(x=x, w=w, b=b, residual=residual, down=self.lora_A, up=up)


class _AdaptedProjection(Projection):
    """x @ (w + up @ down).T + b + residual

    The sum of the weights is formed first, so the tokens go through one product each way. The
    adapter's gradients go through its rank, and never have the size of w.
    """

    def compute(self, down: Array, up: Array, **arrays: Array) -> Array:  # type: ignore[override]
        kernels, kept = self.kernels, {} if self.kept is None else self.kept
        self.down, self.up = kernels.factor(down), kernels.factor(up)
        if "merged" not in kept:
            kept["merged"] = kernels.project(self.up, self.down, residual=arrays["w"])
        y = super().compute(**arrays | {"w": kept["merged"]})
        if self.wanted & {"down", "up"} and self.x is None:
            self.x = kernels.factor(arrays["x"])
        return y

    def gradients(self, gy: Array, earlier: Arrays) -> Arrays:
        found, project = super().gradients(gy, earlier), self.kernels.project
        gy = self.kernels.factor(gy)
        if "up" in self.wanted:
            found["up"] = project(gy.T, project(self.x, self.down.T, narrow=True))
        if "down" in self.wanted:
            found["down"] = project(project(gy, self.up, narrow=True).T, self.x)
        return found
