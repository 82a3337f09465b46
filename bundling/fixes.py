"""Read the table of fixes and apply one to the bundled sources."""

import tomllib
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Edit:
    """Replace `old`, which must occur exactly `count` times in `file`, by `new`."""

    file: str
    old: str
    new: str
    count: int = 1


@dataclass(frozen=True)
class Fix:
    name: str
    reason: str
    edits: list[Edit]

    def apply(self, bundle: Path) -> None:
        for edit in self.edits:
            path = bundle / edit.file
            source = path.read_text(encoding="utf-8")
            if (found := source.count(edit.old)) != edit.count:
                raise ValueError(
                    f"the fix {self.name} no longer applies: {edit.file} has {edit.old!r} "
                    f"{found} times, not {edit.count}"
                )
            path.write_text(source.replace(edit.old, edit.new), encoding="utf-8", newline="\n")


def read_fixes() -> list[Fix]:
    table = tomllib.loads(Path(__file__).with_name("fixes.toml").read_text(encoding="utf-8"))
    return [
        # A fix's file is the default for its edits.
        Fix(name, fix["reason"], [Edit(**{"file": fix["file"], **edit}) for edit in fix["edits"]])
        for name, fix in table.items()
    ]
