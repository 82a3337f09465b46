"""Our fixes to the bundled releases."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Fix:
    path: str
    old: str
    new: str

    def apply(self, bundle: Path) -> None:
        file = bundle / self.path
        text = file.read_text(encoding="utf-8")
        if self.old not in text:
            raise SystemExit(f"A fix no longer applies to {self.path}")
        file.write_text(text.replace(self.old, self.new), encoding="utf-8")


FIXES = [
    Fix("chainer/__init__.py", "from chainer import _environment_check\n", ""),
    Fix("chainer/__init__.py", "_environment_check.check()", ""),
    Fix("chainer/functions/array/as_strided.py", "np.sctypes['int']", "(np.int8, np.int16, np.int32, np.int64)"),
]
