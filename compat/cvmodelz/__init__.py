"""The import names under which programs for cvfinetune 0.12 find models and classifiers."""

from cvmodelz import _protocol

_protocol.install()
