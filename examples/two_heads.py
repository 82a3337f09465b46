"""A second label for each photo, and a second head that learns it. Then both predict.

python examples/two_heads.py labels.csv -mt cvmodelz.ResNet18 -o run --resume auto

labels.csv has the columns path, label and ripe, which is 0 or 1.
"""

import csv
from pathlib import Path

import chainer.functions as F
import chainer.links as L
import numpy as np

import cvfinetune
from cvfinetune.data import ImageDataset
from cvfinetune.finetuner import Finetuner
from cvfinetune.models import Classifier
from cvfinetune.parser import FineTuneParser


class WithRipeness(ImageDataset):
    def __init__(self, *args, ripe, **kwargs):
        super().__init__(*args, **kwargs)
        self.ripe = ripe

    def get_example(self, i):
        image, label = super().get_example(i)
        return image, label, np.int32(self.ripe[self.annotations.image_path(self.uuids[i])])


class TwoHeads(Classifier):
    def __init__(self, model, **kwargs):
        super().__init__(model, **kwargs)
        with self.init_scope():  # so that it is trained, saved and resumed with the rest
            self.ripeness = L.Linear(model.clf_layer.in_size, 2)

    def forward(self, images, labels, ripe):
        features = self.model(images, self.model.feature_stage)
        logits, ripeness = self.model.clf_layer(features), self.ripeness(features)
        loss = self.loss(logits, labels) + F.softmax_cross_entropy(ripeness, ripe)
        metrics = self.evaluations(logits, labels)
        self.report(loss=loss, ripe_accuracy=F.accuracy(ripeness, ripe), **metrics)
        return loss


opts = FineTuneParser().parse_args()
table = Path(opts.data)
with table.open(encoding="utf-8", newline="") as file:
    ripe = {table.parent / row["path"]: int(row["ripe"]) for row in csv.DictReader(file)}

tuner = Finetuner(
    opts,
    classifier_cls=TwoHeads,
    dataset_cls=WithRipeness,
    dataset_kwargs_factory=lambda subset: {"ripe": ripe},
)
tuner.run()

model = cvfinetune.load(tuner.options.output, classifier_cls=TwoHeads)
photos = list(ripe)[:5]
chances = F.softmax(model.classifier.ripeness(model.embed(photos))).array[:, 1]
for prediction, chance in zip(model.predict(photos), chances, strict=True):
    print(f"{prediction.path}: {prediction.label}, ripe with probability {chance:.2f}")
