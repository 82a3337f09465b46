"""A trial is an ordinary run. These are its options."""

from pathlib import Path

from cvfinetune.auto._plan import Trial
from cvfinetune.models import Model
from cvfinetune.options import FitOptions, Options


def trial_options(
    asked: FitOptions, trial: Trial, model: Model, output: Path, balanced: bool
) -> Options:
    below = model.stages()[: model.stage_index(trial.first_trained)]
    paths = [path for path, _ in model.namedparams()]
    links = (link for stage in below for link in stage.links)
    frozen = [link for link in links if any(path.startswith(f"/{link}/") for path in paths)]
    return asked.for_training(
        output=str(output),
        resume="auto",
        resume_options="given",  # on another device, the precision may have to change
        overwrite=False,
        weights=None,
        pooling=None,
        input_size=model.preprocessing.size,
        epochs=trial.epochs,
        batch_size=trial.batch_size,
        optimizer="adamw",
        learning_rate=trial.head_rate,
        finetune_keywords=[f"backbone={trial.rate / trial.head_rate:g}"],
        decay=0.01,
        schedule="one_cycle",
        cycle_shape="cosine",
        label_smoothing=model.task.smoothing,
        class_weights="balanced" if balanced else None,
        freeze=[f"/model/{link}/" for link in frozen],
        cache_features=trial.cached,
        token_share=trial.token_share,
        augmentations=[],
        keep_last=0,
    )
