"""Trains one model on whole images and a second on their parts, and joins their predictions.

python examples/parts.py data.yml CUB200 UNI2x2 -mt cvmodelz.ResNet18 --part_input_size 112
"""

import chainer
import chainer.functions as F
import numpy as np
from chainercv import transforms

from cvdatasets.dataset import AnnotationsReadMixin, TransformMixin, UniformPartMixin
from cvfinetune.finetuner import FinetunerFactory
from cvfinetune.parser import FineTuneParser
from cvmodelz.classifiers import SeparateModelClassifier


class PartDataset(TransformMixin, UniformPartMixin, AnnotationsReadMixin):
    def __init__(self, *args, prepare, center_crop_on_val, **kwargs):
        super().__init__(*args, **kwargs)
        self.prepare = prepare

    def transform(self, im_obj):
        image = self.view(im_obj.im_array, self.size, self._size)
        crops = im_obj.visible_crops(self.ratio)
        parts = np.stack([self.view(crop, self.part_size, self._part_size) for crop in crops])
        return image, parts, im_obj.label + self.label_shift

    def view(self, pixels, scaled_size, size):
        image = self.prepare(pixels, size=scaled_size)
        if not chainer.config.train:
            return transforms.center_crop(image, size)
        return transforms.random_flip(transforms.random_crop(image, size), x_random=True)


class PartClassifier(SeparateModelClassifier):
    def forward(self, images, parts, labels):
        whole = self.model(images)
        each_part = self.separate_model(parts.reshape(-1, *parts.shape[2:]))
        of_parts = F.mean(each_part.reshape(*parts.shape[:2], -1), axis=1)
        loss = (self.loss(whole, labels) + self.loss(of_parts, labels)) / 2
        self.report(
            loss=loss,
            accuracy=F.accuracy(F.log_softmax(whole) + F.log_softmax(of_parts), labels),
            whole_accuracy=F.accuracy(whole, labels),
            part_accuracy=F.accuracy(of_parts, labels),
        )
        return loss


opts = FineTuneParser().parse_args()
FinetunerFactory()(opts, dataset_cls=PartDataset, classifier_cls=PartClassifier).run()
