"""Fused units over stock Chainer links, and the back ends that make them fast."""

from cvfinetune.kernels._accelerate import accelerate
from cvfinetune.kernels._backends import describe_backend, using_backend
from cvfinetune.kernels._fixed_weights import fixed_weights
from cvfinetune.kernels._pooled import pooled_conv_unit
from cvfinetune.kernels._precision import using_precision
from cvfinetune.kernels._statistics import freeze_statistics, statistics_frozen
from cvfinetune.kernels._threads import available_threads, set_threads
from cvfinetune.kernels._transformer import attention_unit, layer_norm, mlp_unit
from cvfinetune.kernels._units import conv_unit, global_average_pool, linear, max_pool

__all__ = [
    "accelerate",
    "attention_unit",
    "available_threads",
    "conv_unit",
    "describe_backend",
    "fixed_weights",
    "freeze_statistics",
    "global_average_pool",
    "layer_norm",
    "linear",
    "max_pool",
    "mlp_unit",
    "pooled_conv_unit",
    "set_threads",
    "statistics_frozen",
    "using_backend",
    "using_precision",
]
