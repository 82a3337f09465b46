"""fit.yml, and whether a `fit` starts afresh or goes on."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from cvfinetune._storage import RunFolder, write_yaml
from cvfinetune._text import read_yaml
from cvfinetune.errors import UserError
from cvfinetune.finetuner._start import Start, plan_start
from cvfinetune.options import Options
from cvfinetune.options._values import DefaultOutput

_FORMAT_VERSION = 1


@dataclass
class Record:
    """What was asked, planned, tried and chosen. docs/fit.md describes it."""

    request: dict[str, Any]
    photos: str
    backbone: str
    model_type: str
    plan: dict[str, Any]
    selected_by: str
    tried: list[dict[str, Any]] = field(default_factory=list)
    chosen: str | None = None
    format: int = _FORMAT_VERSION

    @classmethod
    def read(cls, path: Path) -> Self:
        stored = read_yaml(path)
        version = stored.get("format") if isinstance(stored, dict) else None
        if isinstance(version, int) and version > _FORMAT_VERSION:
            raise UserError(f"{path} has format version {version}. Upgrade cvfinetune.")
        try:
            return cls(**stored)
        except TypeError:
            raise UserError(f"{path} is not as fit wrote it. Use --overwrite.") from None

    def check(self, what: str, digest: str) -> None:
        """`what` is "photos" or "backbone"."""
        changed = {"photos": "photos or their labels", "backbone": "backbone's weights"}[what]
        if digest != getattr(self, what):
            raise UserError(
                f"The {changed} have changed since the run began. Start afresh with --overwrite, "
                "or in another folder."
            )

    def write(self, path: Path) -> None:
        write_yaml(path, dataclasses.asdict(self))


def find_start(options: Options) -> tuple[Options, Start, Record | None]:
    """The options with their output folder settled, and the record of the run to go on with."""
    if options.resume not in (None, "", "auto"):
        named = RunFolder(str(options.resume))
        if not (
            isinstance(options.output, DefaultOutput) or named.is_same(RunFolder(options.output))
        ):
            raise UserError(
                "fit goes on in the run's own folder. Give it once, as -o RUN --resume."
            )
        if isinstance(options.output, DefaultOutput):  # which a resume command spells out
            options = dataclasses.replace(options, output=DefaultOutput(options.resume))
    folder = RunFolder(options.output)
    if options.resume is not None:
        if folder.recipe.is_file():
            return options, Start({}, in_place=True), Record.read(folder.recipe)
        if options.resume != "auto" or folder.results():
            raise UserError(f"There is no run of fit to resume: {folder.recipe} does not exist.")
    start = plan_start(dataclasses.replace(options, resume=None))
    return dataclasses.replace(options, output=start.settled["output"]), start, None
