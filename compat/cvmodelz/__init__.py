"""The import name cvmodelz, for existing scripts."""
