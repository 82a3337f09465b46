"""The import name under which programs for cvfinetune 0.12 find `MiniBatchUpdater`."""
