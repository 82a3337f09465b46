"""The import name cvdatasets, for existing scripts."""
