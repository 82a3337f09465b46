"""A graph's weights in 8 bits, calibrated on what real photos bring to each layer.

A channel that carries large values gets finer steps for its weights, and each bias takes up the
mean error of its layer. Linear layers below the head also multiply integers, and round their input
as it comes. Convolutions and the head compute in float32: rounding their inputs loses answers.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from cvfinetune.inference._onnx_graph import OUTPUT, Graph

_FEWEST_WEIGHTS = 256  # below this, the scales and nodes take about as much room as is saved
_BALANCE = 0.5  # the share of a channel's range that moves from the inputs to the weights

Observer = Callable[[Graph, list[str]], Iterable[list[np.ndarray]]]
"""Runs a graph on each calibration photo, and gives the values of these names."""


class _Channels(NamedTuple):
    """Of a layer's input."""

    mean: np.ndarray
    largest: np.ndarray


def quantize(graph: Graph, observe: Observer) -> None:
    constants = {tensor.name: tensor for tensor in graph.constants}
    layers = [
        node
        for node in graph.nodes
        if node.op_type in ("Conv", "Gemm")
        and all(name in constants for name in node.input[1:])
        and np.prod(constants[node.input[1]].dims) >= _FEWEST_WEIGHTS
    ]
    inputs = _calibrated(graph, layers, observe)
    nodes, graph.nodes = graph.nodes, []
    replaced = {name for node in layers for name in node.input[1:]}
    graph.constants = [tensor for tensor in graph.constants if tensor.name not in replaced]
    products = [node.output[0] for node in nodes if node.op_type == "Gemm"]
    last = next(n for n, node in enumerate(nodes) if OUTPUT in node.output)
    below_head = [node.output[0] for node in nodes[:last] if node.output[0] in products][:-1]
    for node in nodes:
        if (name := node.output[0]) not in inputs:
            graph.nodes.append(node)
            continue
        w, *b = (numpy_helper.to_array(constants[each]) for each in node.input[1:])
        _add_layer(graph, node, w, b[0] if b else 0, inputs[name], name in below_head)


def _calibrated(graph: Graph, layers: list[NodeProto], observe: Observer) -> dict[str, _Channels]:
    """By the name of each layer's output."""
    if not layers:
        return {}
    probed, names = graph.copy(), []
    for node in layers:
        x, axes = node.input[0], [0, 2, 3] if node.op_type == "Conv" else [0]
        names.append(probed.reduce("ReduceMean", x, axes, keepdims=False))
        names.append(probed.reduce("ReduceMax", probed.add("Abs", x), axes, keepdims=False))
    seen = list(map(np.array, zip(*observe(probed, names), strict=True)))
    pairs = zip(layers, seen[::2], seen[1::2], strict=True)
    return {node.output[0]: _Channels(means.mean(0), tops.max(0)) for node, means, tops in pairs}


def _add_layer(
    graph: Graph, node: NodeProto, w: np.ndarray, b: Any, x: _Channels, in_integers: bool
) -> None:
    add, outputs, taps = graph.add, list(node.output), (1,) * (w.ndim - 2)
    groups = len(x.mean) // w.shape[1]
    gains = (_gains(w, x) if groups == 1 else np.ones(w.shape[1], np.float32)).reshape(-1, *taps)
    whole, steps = _rounded((w * gains).reshape(len(w), -1), in_integers)
    whole, steps = whole.reshape(w.shape), steps.reshape(-1, 1, *taps)
    errors = (w - whole * steps / gains).reshape(groups, len(w) // groups, w.shape[1], -1).sum(3)
    b = b + (errors @ x.mean.reshape(groups, -1, 1)).ravel()
    if not in_integers:  # a runtime works these out once, as it loads the file
        rounded = add("Mul", add("Cast", graph.exact(whole), to=TensorProto.FLOAT), steps)
        settings = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        add(node.op_type, node.input[0], add("Div", rounded, gains), b, outputs=outputs, **settings)
        return
    bytes_, step, zero = names = [graph.new_name() for _ in range(3)]
    add("DynamicQuantizeLinear", add("Mul", node.input[0], 1 / gains), outputs=names)
    zeros = graph.exact(np.zeros(len(w), np.int8))
    sums = add("MatMulInteger", bytes_, graph.exact(whole.T), zero, zeros)
    y = add("Mul", add("Cast", sums, to=TensorProto.FLOAT), add("Mul", step, steps.ravel()))
    add("Add", y, b, outputs=outputs)


def _gains(w: np.ndarray, x: _Channels) -> np.ndarray:
    """For each input channel. The floors are for channels that the photos left silent."""
    tops = np.abs(w).max(axis=(0, *range(2, w.ndim)))
    inputs, weights = (np.maximum(v, 0.05 * v.mean() + 1e-12) for v in (x.largest, tops))
    return inputs**_BALANCE / weights ** (1 - _BALANCE)


def _rounded(rows: np.ndarray, in_integers: bool) -> tuple[np.ndarray, np.ndarray]:
    """Whole numbers, and a step for each row."""
    largest = np.abs(rows).max(1)
    if in_integers:  # x86 without VNNI adds two neighbours' products in 16 bits, which must hold
        largest = np.maximum(largest, np.abs(rows[:, 1:] + rows[:, :-1]).max(1, initial=0))
    steps = np.maximum(largest / 127, 1e-30)
    return np.rint(rows / steps[:, None]).astype(np.int8), steps
