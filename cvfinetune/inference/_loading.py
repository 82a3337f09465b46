"""From a run folder or a weights file to a model that predicts."""

import os
from pathlib import Path

from cvfinetune._storage import Archive, RunFolder
from cvfinetune.errors import UserError
from cvfinetune.inference._predictor import Predictor
from cvfinetune.kernels._backends import open_gpu
from cvfinetune.kernels._precision import arithmetic
from cvfinetune.models import ModelFactory
from cvfinetune.models._hub import fetch_weights, is_hub_id
from cvfinetune.models._weights import Weights


def load(
    source: str | os.PathLike[str], *, model_type: str | None = None, gpu: int = -1
) -> Predictor:
    """Open a run folder, a weights file, a checkpoint, a hub id or a hub model's folder.

    Args:
        model_type: The model, for a file that does not name its own.
        gpu: The GPU's id, or -1 for the CPU.
    """
    device = open_gpu(gpu, arithmetic().precision) if gpu >= 0 else None
    path = Path(source).expanduser()
    run: RunFolder | None = None
    if (path / "config.json").is_file() and not RunFolder(path).results():
        weights = Weights.read(path / "model.safetensors")
    elif path.exists():
        run = RunFolder.around(path)
        weights = Weights.read(_newest_weights(run) if path.is_dir() else path)
        if not (path.is_dir() or path.absolute() in run.results()):
            run = None  # the file only happens to lie there
    elif is_hub_id(str(source)) and not path.parent.exists():
        try:
            weights = fetch_weights(str(source))
        except UserError as error:
            raise UserError(f"There is no file or folder {path}. {error}") from error
        model_type = model_type or str(source)
    else:
        raise UserError(f"{path} does not exist. Give a run folder or a weights file.")

    model = ModelFactory._from_weights(weights, model_type)
    if device:
        model.to_device(device)
    predictor = Predictor(model)
    predictor._source, predictor._run = weights.source, run
    predictor._has_head = weights.description.get("has_head", True)
    return predictor


def _newest_weights(run: RunFolder) -> Path:
    """The final weights, unless the run is unfinished or went on after them."""
    if run.final.exists() and _iteration(run.final) >= _iteration(run.latest):
        return run.final
    if run.all_checkpoints():
        return run.path
    if run.best.exists():
        return run.best
    raise UserError(f"{run.path} holds no weights. Give a run folder or a weights file.")


def _iteration(path: Path) -> int:
    try:
        return Archive.read(path, wanted=lambda key: False).meta.get("iteration", 0)
    except UserError:
        return 0
