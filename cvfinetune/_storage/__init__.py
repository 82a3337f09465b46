"""Files that survive a kill: atomic writes, npz archives and the run folder."""

from cvfinetune._storage._archive import Archive, restore, shapes_of, state_of
from cvfinetune._storage._atomic import replacing, write_text, write_yaml
from cvfinetune._storage._checkpoint import read_checkpoint
from cvfinetune._storage._folder import SPLIT_COLUMNS, FolderBusy, RunFolder

__all__ = [
    "Archive",
    "FolderBusy",
    "RunFolder",
    "read_checkpoint",
    "replacing",
    "restore",
    "shapes_of",
    "state_of",
    "write_text",
    "write_yaml",
]
