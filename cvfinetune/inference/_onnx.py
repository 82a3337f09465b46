"""ONNX from a trace of the model's own forward pass."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import chainer
import numpy as np
import onnx
import onnxruntime
from onnx import helper

import cvfinetune
from cvfinetune import kernels
from cvfinetune.errors import UserError, first_few
from cvfinetune.inference._onnx_functions import CONVERTERS, convert
from cvfinetune.inference._onnx_graph import INPUT, OUTPUT, TRACED_BATCHES, Call, Graph, Tensor
from cvfinetune.models import Model

_OPSET, _IR_VERSION = 17, 8  # the first with LayerNormalization
_CHECKED_BATCHES = (1, 4)  # not those that are traced
_TOLERANCE = 1e-4
_MOST_BYTES = 2_000_000_000  # protobuf's limit


def checked_onnx(model: Model) -> tuple[bytes, float]:
    """The file's content, and onnxruntime's largest deviation over the largest output."""
    if (size := sum(p.array.nbytes for p in model.params() if p.is_initialized)) > _MOST_BYTES:
        raise UserError(f"The weights have {size:,} bytes, and ONNX's limit is {_MOST_BYTES:,}.")
    with chainer.using_config("train", False):
        content = _as_onnx(model).SerializeToString()
        return content, _check(model, content)


def _images(model: Model, n: int) -> np.ndarray:
    """Smooth blobs of colour, which are nearer to photos than noise is."""
    return np.stack(
        [*map(model.prepare, np.random.default_rng(n).integers(256, size=(n, 9, 9, 3)))]
    )


class _Trace(chainer.FunctionHook):
    """The functions of one forward pass, in their order."""

    def __init__(self, model: Model, batch: int) -> None:
        self.calls: list[tuple[chainer.FunctionNode, Sequence[np.ndarray]]] = []
        x = chainer.Variable(_images(model, batch))
        with self, kernels.using_backend("chainer"), chainer.force_backprop_mode():
            y = chainer.as_variable(model(x))
        self.x, self.y = x.node, y.node

    def forward_preprocess(self, function: Any, in_data: Sequence[np.ndarray]) -> None:
        self.calls.append((getattr(function, "node", function), in_data))

    def steps(self) -> list[tuple[chainer.FunctionNode, Sequence[np.ndarray]]]:
        """The calls that the output depends on."""
        needed, steps = {self.y.creator_node}, []
        for function, arrays in reversed(self.calls):
            if function in needed:
                needed.update(node.creator_node for node in function.inputs)
                steps.append((function, arrays))
        return steps[::-1]


def _as_onnx(model: Model) -> onnx.ModelProto:
    """Two traces with different batches tell which sizes follow the batch."""
    first, second = (_Trace(model, batch) for batch in TRACED_BATCHES)
    steps, twins = first.steps(), [function for function, _ in second.steps()]
    if [type(function) for function, _ in steps] != list(map(type, twins)):
        raise _not_traceable(model, "runs other functions for another batch size")
    graph = Graph()
    tensors = {first.x: Tensor(INPUT, first.x.shape, second.x.shape)}
    missing: dict[str, None] = {}
    for (function, arrays), twin in zip(steps, twins, strict=True):
        outputs = {
            index: (node, Tensor("", node.shape, twin.outputs[index]().shape))
            for index, reference in enumerate(function.outputs)
            if (node := reference()) is not None
        }
        is_constant = not any(node in tensors for node in function.inputs)
        if is_constant and all(tensor.is_fixed for _, tensor in outputs.values()):
            continue  # whoever uses its result stores that
        inputs = [
            tensors.get(node) or Tensor(graph.constant(array), array.shape, array.shape)
            for node, array in zip(function.inputs, arrays, strict=True)
        ]
        tensors.update(outputs.values())
        name = type(getattr(function, "function", function)).__name__
        call = Call(graph, function, inputs, {index: pair[1] for index, pair in outputs.items()})
        try:
            if name not in CONVERTERS or not type(function).__module__.startswith("chainer."):
                raise NotImplementedError
            convert(name, call)
        except NotImplementedError as error:
            missing[f"{name} {error}".strip()] = None
    if missing:
        raise UserError(
            f"{model.model_type} uses functions that cannot be exported: {first_few(missing, 10)}."
        )
    if first.y not in tensors:
        raise _not_traceable(model, "has an output that no function links to its input")
    graph.add("Identity", tensors[first.y], outputs=[OUTPUT])

    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *node.shape[1:]])]
        for name, node in ((INPUT, first.x), (OUTPUT, first.y))
    ]
    proto = helper.make_model(
        helper.make_graph(graph.nodes, model.model_type, ends[0], ends[1], graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="cvfinetune",
        producer_version=cvfinetune.__version__,
    )
    names = model.class_names or [str(row) for row in range(model.n_classes)]
    metadata = {
        "model_type": model.model_type,
        "class_names": json.dumps(names),
        "preprocessing": json.dumps(dataclasses.asdict(model.preprocessing)),
    }
    if stored := model.task.description():
        values = {
            k: v for k, v in stored["task_values"].items() if v and k not in ("scale", "shift")
        }
        metadata |= {"task": stored["task"]} | {k: json.dumps(v) for k, v in values.items()}
    helper.set_model_props(proto, metadata)
    return proto


def _check(model: Model, content: bytes) -> float:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = kernels.available_threads(), 4
    batches = [_images(model, n) for n in _CHECKED_BATCHES]
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        theirs = np.concatenate([session.run(None, {INPUT: x})[0] for x in batches])
    except Exception as error:  # onnxruntime's errors share no other base
        raise _not_traceable(model, f"fails in onnxruntime ({error})") from error
    with chainer.no_backprop_mode():
        ours = np.concatenate([model(x).array for x in batches])
    deviation = np.inf
    if theirs.shape == ours.shape:
        deviation = np.abs(theirs - ours).max() / (np.abs(ours).max() or 1)
    if not deviation <= _TOLERANCE:
        raise _not_traceable(
            model, f"is off in onnxruntime by {deviation:.1e} of its largest logit"
        )
    return float(deviation)


def _not_traceable(model: Model, problem: str) -> UserError:
    return UserError(
        f"Nothing was written: the trace of {model.model_type} {problem}. A forward pass has to "
        "use Chainer's functions on Variables throughout, and the same ones for every input."
    )
