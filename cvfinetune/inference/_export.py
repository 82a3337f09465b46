"""A model's files for other programs, written where they destroy nothing."""

import copy
import dataclasses
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from cvfinetune._storage import Outputs, marked, remember, replacing, unedited
from cvfinetune.errors import UserError, nearest
from cvfinetune.inference._export_request import Agreement, Request
from cvfinetune.models import Model, hub_files
from cvfinetune.tasks import Head

_FORMATS = ("onnx", "hub")
_OUR_ONNX = marked(b"\x12\x0acvfinetune")  # the field producer_name
_OTHER_FORMATS = {
    *(".tflite", ".lite", ".pb", ".h5", ".hdf5", ".keras", ".pt", ".pth", ".pte", ".torchscript"),
    *(".mlmodel", ".mlpackage", ".engine", ".trt", ".xml", ".ort", ".gguf", ".rknn", ".hef"),
    *(".npz", ".npy", ".safetensors", ".ckpt", ".pkl", ".json", ".zip"),
}


def export(
    model: Model, path: Path, format: str, overwrite: bool, inputs: Iterable[Path], asked: Request
) -> Agreement:
    if format not in _FORMATS:
        raise UserError(f"There is no format {format!r}. {nearest(format, _FORMATS)}")
    if model.xp is not np:
        raise UserError("Export runs on the CPU. Load the model without a GPU.")
    agreement = Agreement()
    if format == "hub" and (asked.with_preprocessing or asked.int8 or asked.is_checked):
        raise UserError("--with_preprocessing, --int8 and --photos are for ONNX, not --format hub.")
    inputs = [*inputs, *map(Path, asked.photos)]
    if format == "hub":
        files = {path / name: content for name, content in hub_files(_folded(model)).items()}
        Outputs(dict.fromkeys(files, unedited("")), overwrite).check(inputs)
    else:
        Outputs({path: _OUR_ONNX}, overwrite).check(inputs)
        if (suffix := path.suffix.lower()) in _OTHER_FORMATS:
            raise UserError(
                f"export writes ONNX, and no {suffix} file. Name it {path.stem}.onnx, and convert "
                "that with the other format's own tools."
            )
        content, agreement = _as_onnx(_folded(model), asked)
        files = {path: content}
    for target, content in files.items():
        with replacing(target) as file:
            file.write(content)
        if format == "hub":
            remember(target)
    return agreement


def _as_onnx(model: Model, asked: Request) -> tuple[bytes, Agreement]:
    try:
        from cvfinetune.inference._onnx import checked_onnx
    except ModuleNotFoundError as error:
        raise UserError(
            f'Export needs {error.name}. Install the extra: pip install ".[onnx]" in '
            "cvfinetune's checkout."
        ) from error
    return checked_onnx(model, asked)


def _folded(model: Model) -> Model:
    """A model whose head itself gives calibrated logits, or values in the user's units."""
    if not (task := model.task).scale:
        return model
    model, head = copy.deepcopy(model), Head.of(model.clf_layer)
    Head(head.W * np.array(task.scale)[:, None], task.final(head.b)).put_into(model.clf_layer)
    model.task = dataclasses.replace(task, scale=(), shift=())
    return model
