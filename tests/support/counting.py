"""A whole task in one file, as docs/tasks.md shows it."""

import chainer.functions as F
import numpy as np

from cvfinetune.tasks import Loss, Task


class Poisson(Loss):
    def each(self, logits, targets):
        return F.exp(logits) - targets * logits


class Counting(Task):
    name, loss, metric = "counting", Poisson, "count_error"

    def read(self, rows, known=()):
        return [tuple((name, float(cell)) for name, cell in row.cells.items()) for row in rows]

    def outputs(self, logits):
        return np.exp(self.final(logits))

    def metrics(self, outputs, truths):
        return {"count_error": float(np.abs(outputs - truths).mean())}
