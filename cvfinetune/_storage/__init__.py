"""Files that survive a kill: atomic writes, their guard, npz archives and the run folder."""

from cvfinetune._storage._archive import Archive, restore, shapes_of, state_of
from cvfinetune._storage._atomic import refresh, replacing, write_text, write_yaml
from cvfinetune._storage._checkpoint import read_checkpoint
from cvfinetune._storage._folder import REPORT, SPLIT_COLUMNS, FolderBusy, RunFolder, is_plot
from cvfinetune._storage._outputs import Kind, Outputs, is_of, marked, remember, unedited
from cvfinetune._storage._tables import FORMULA, as_text_cell, csv_rows
