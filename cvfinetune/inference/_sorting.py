"""Photos copied into a folder for each class."""

SET_APART = "_unsure", "_unknown"
