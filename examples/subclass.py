"""A finetuner with its own augmentation, rate groups and schedule.

python examples/subclass.py photos -mt cvmodelz.ResNet50 -g0
"""

import numpy as np
from PIL import ImageFilter

from cvfinetune.data import ImageDataset
from cvfinetune.finetuner import Finetuner
from cvfinetune.optimizer_hooks import FinetuneLR
from cvfinetune.parser import FineTuneParser
from cvfinetune.training.extensions import TriStageShift


class SometimesBlurred(ImageDataset):
    def transform(self, image):
        # np.random is seeded for each example, so this repeats exactly, also after a resume.
        if self.augment and np.random.rand() < 0.2:
            image = image.filter(ImageFilter.GaussianBlur(1))
        return super().transform(image)


class GentleFinetuner(Finetuner):
    def new_hooks(self):
        return [*super().new_hooks(), FinetuneLR(["backbone"], 0.1)]

    def new_trainer(self, **kwargs):
        trainer = super().new_trainer(**kwargs)
        trainer.extend(TriStageShift("lr"))
        return trainer


opts = FineTuneParser().parse_args()
GentleFinetuner(opts, dataset_cls=SometimesBlurred).run()
