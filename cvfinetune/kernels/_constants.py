"""Constant arrays that stay on the GPU, since a step that uploads cannot become a CUDA graph."""

from collections.abc import Callable
from typing import Any

import chainer
import numpy as np

_MOST = 32
_known: dict[Any, Any] = {}


def constant(make: Callable[..., Any], *numbers: Any) -> Any:
    """`make(*numbers)` in float32 on the current GPU. The arguments are small arrays or lists."""
    cupy, arrays = chainer.backends.cuda.cupy, [np.asarray(each) for each in numbers]
    key = cupy.cuda.get_device_id(), make, *((a.shape, a.dtype, a.tobytes()) for a in arrays)
    array = _known.pop(key, None)
    _known[key] = cupy.asarray(make(*arrays), np.float32) if array is None else array
    if len(_known) > _MOST:
        del _known[next(iter(_known))]
    return _known[key]


def constants_in_use() -> list[Any]:
    return list(_known.values())
