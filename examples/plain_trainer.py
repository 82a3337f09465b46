"""The hooks and extensions on a plain Chainer trainer. Kill it and start it again: it goes on.

python examples/plain_trainer.py demo/digits --size 64
"""

import argparse
from pathlib import Path

import chainer
from chainer.training import extensions

from cvfinetune.data import Augmentation, ImageDataset, Loader, read_annotations
from cvfinetune.models import ModelFactory
from cvfinetune.optimizer_hooks import FinetuneLR, GroupedWeightDecay
from cvfinetune.training import Evaluator, resume
from cvfinetune.training.extensions import AnnealingShift, Freeze, IntervalSnapshot, RateReport

parser = argparse.ArgumentParser()
parser.add_argument("folder", help="with train/<class>/ and val/<class>/")
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()

annotations = read_annotations(args.folder)
model = ModelFactory.new(
    "cvmodelz.ResNet18",
    pretrained_model="auto",
    n_classes=annotations.n_classes,
    input_size=args.size,
)
model.class_names = annotations.class_names  # for `cvfinetune predict result`
classifier = chainer.links.Classifier(model)
crops = Augmentation(["random_crop"])
train = ImageDataset(annotations, annotations.train_uuids, model.preprocessing, crops)
val = ImageDataset(annotations, annotations.test_uuids, model.preprocessing)

optimizer = chainer.optimizers.AdamW(alpha=3e-3).setup(classifier)
optimizer.add_hook(FinetuneLR(["backbone"], 0.1))
optimizer.add_hook(GroupedWeightDecay(0.01))

updater = chainer.training.StandardUpdater(Loader(train, 32, seed=0), optimizer)
trainer = chainer.training.Trainer(updater, (args.epochs, "epoch"), out="result")
trainer.extend(AnnealingShift("lr", decay_style="cosine"))
trainer.extend(Freeze(unfreeze={"res2": 1}))
trainer.extend(Evaluator(Loader(val, 32, seed=0, shuffle=False, repeat=False), classifier))
trainer.extend(RateReport())
trainer.extend(extensions.LogReport())
trainer.extend(extensions.PrintReport(["epoch", "main/loss", "val/main/accuracy", "lr/backbone"]))
trainer.extend(IntervalSnapshot(save_n_epochs=10, min_save_epoch=0))

if any(Path("result/checkpoints").glob("*_ckpt.npz")):
    resume(trainer, "result")
trainer.run()
