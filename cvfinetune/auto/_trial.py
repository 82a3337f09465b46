"""A trial is an ordinary run, on photos that have no data.yml and from weights in memory."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import chainer

from cvfinetune._storage import RunFolder, state_of
from cvfinetune.auto._plan import Trial
from cvfinetune.data import Annotations, DataConfig
from cvfinetune.finetuner import Finetuner
from cvfinetune.models import Classifier, Model
from cvfinetune.models._weights import Weights
from cvfinetune.options import Options

LABEL_SMOOTHING = 0.1


def weights_of(model: Model) -> Weights:
    """A copy of the model as it is now."""
    return Weights(model.model_type, state_of(Classifier(model)), model.description())


class TrialRun(Finetuner):
    """Trains the model of `start` in `folder`, or goes on with what is there."""

    _suggests_precision = False  # fit has chosen

    def __init__(
        self,
        base: Options,
        trial: Trial,
        start: Model,
        annotations: Annotations,
        folder: RunFolder,
        balanced: bool,
        resume_command: str,
    ) -> None:
        self._start_model, self._annotations, self._command = start, annotations, resume_command
        options = dataclasses.replace(base, **_recipe(trial, start, folder.path, balanced))
        super().__init__(argparse.Namespace(**vars(options)))

    def read_annotations(self) -> Annotations:
        return self._annotations

    def _read_config(self) -> DataConfig:
        return DataConfig({}, self.options.data)

    def _find_weights(self, clf: chainer.Link) -> Weights | None:
        return (
            super()._find_weights(clf) if self._start.checkpoint else weights_of(self._start_model)
        )

    def _resume_command(self) -> str:
        return self._command

    def _data_record(self) -> dict[str, Any]:
        """`fit` has compared the photos by their content. Their paths may have changed."""
        return super()._data_record() | {"fingerprint": ""}

    @property
    def _keeps_head(self) -> bool:
        return True


def _recipe(trial: Trial, model: Model, output: Path, balanced: bool) -> dict[str, Any]:
    below = model.stages()[: model.stage_index(trial.first_trained)]
    paths = [path for path, _ in model.namedparams()]
    links = (link for stage in below for link in stage.links)
    frozen = [link for link in links if any(path.startswith(f"/{link}/") for path in paths)]
    return {
        "output": str(output),
        "resume": "auto",
        "resume_options": "given",  # on another device, the precision may have to change
        "overwrite": False,
        "weights": None,
        "val_fraction": None,
        "input_size": model.preprocessing.size,
        "epochs": trial.epochs,
        "batch_size": trial.batch_size,
        "optimizer": "adamw",
        "learning_rate": trial.head_rate,
        "finetune_keywords": [f"backbone={trial.rate / trial.head_rate:g}"],
        "decay": 0.01,
        "schedule": "one_cycle",
        "cycle_shape": "cosine",
        "label_smoothing": LABEL_SMOOTHING,
        "class_weights": "balanced" if balanced else None,
        "freeze": [f"/model/{link}/" for link in frozen],
        "cache_features": trial.cached,
        "token_share": trial.token_share,
        "augmentations": [],
        "keep_last": 0,
    }
