"""The import names under which programs for cvfinetune 0.12 find models and classifiers."""
