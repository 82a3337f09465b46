"""oneDNN's own convolution primitives, on channels-last images."""

from typing import Any

from cvfinetune.kernels._protocol import Window
from cvfinetune.kernels.onednn._arrays import image_layout
from cvfinetune.kernels.onednn._library import DIRECT, TRAINING, Layout, Primitive, primitive

Shape = tuple[int, ...]


def filter_shape(x_shape: Shape, y_shape: Shape, window: Window) -> Shape:
    """oneDNN gives groups an axis of their own."""
    groups = window.groups
    shape = (y_shape[1] // groups, x_shape[1] // groups, *window.size)
    return (groups, *shape) if groups > 1 else shape


def is_depthwise(x_shape: Shape, y_shape: Shape, window: Window) -> bool:
    return x_shape[1] == y_shape[1] == window.groups > 1


def _geometry(window: Window) -> tuple[Any, ...]:
    gaps = (window.dilate[0] - 1, window.dilate[1] - 1)
    return window.stride, gaps, window.pad, window.pad


def forward(x_shape: Shape, y_shape: Shape, window: Window, bias: bool = False) -> Primitive:
    w = Layout(filter_shape(x_shape, y_shape, window))
    b = Layout(y_shape[1:2], (1,)) if bias else None
    layouts = image_layout(x_shape), w, b, image_layout(y_shape)
    return primitive("convolution_forward", TRAINING, DIRECT, *layouts, *_geometry(window))


def backward_data(x_shape: Shape, y_shape: Shape, window: Window) -> Primitive:
    w = Layout(filter_shape(x_shape, y_shape, window))
    layouts = image_layout(x_shape), w, image_layout(y_shape)
    hint = forward(x_shape, y_shape, window)
    return primitive("convolution_backward_data", DIRECT, *layouts, *_geometry(window), hint)


def backward_weights(x_shape: Shape, y_shape: Shape, window: Window) -> Primitive:
    """oneDNN chooses the images' layouts: only its depthwise channels-last kernels are fast."""
    image = image_layout if is_depthwise(x_shape, y_shape, window) else Layout
    layouts = image(x_shape), Layout(filter_shape(x_shape, y_shape, window)), None, image(y_shape)
    hint = forward(x_shape, y_shape, window)
    return primitive("convolution_backward_weights", DIRECT, *layouts, *_geometry(window), hint)
