"""Helpers under the names that scripts for cvfinetune 0.12 import."""
