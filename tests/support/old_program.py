"""A classifier written for cvfinetune 0.12, in the manner of the research programs that use it."""

import chainer
import chainer.functions as F
import numpy as np
from chainer.training.updaters import StandardUpdater
from chainercv import transforms
from cvargparse import Arg, BaseParser

from chainer_addons.training import MiniBatchUpdater
from cvdatasets import AnnotationArgs, FileListAnnotations
from cvdatasets import dataset as mixins
from cvdatasets.utils.transforms import color_jitter
from cvfinetune import finetuner
from cvfinetune.parser import FineTuneParser
from cvfinetune.parser.utils import populate_args
from cvfinetune.training import Trainer
from cvmodelz.classifiers import SeparateModelClassifier


class Notes(FileListAnnotations):
    def load_files(self, file_obj):
        super().load_files(file_obj).load_files(zoom=("zoom.txt", False))
        return file_obj

    def parse_annotations(self):
        super().parse_annotations()
        self.zooms = np.array(self.files.zoom, np.float32)

    def zoom(self, uuid):
        return self.zooms[self.uuid_to_idx[uuid]]


class Photos(
    mixins.ImageProfilerMixin,
    mixins.TransformMixin,
    mixins.UniformPartMixin,
    mixins.SamplingMixin,
    mixins.AnnotationsReadMixin,
):
    def __init__(self, *args, prepare, center_crop_on_val, **kwargs):
        super().__init__(*args, **kwargs)
        self.prepare = prepare

    def transform(self, im_obj):
        pixels, _, label = im_obj.as_tuple()
        image = transforms.random_crop(self.prepare(pixels, size=self.size), self._size)
        if tuple(self.size) != tuple(self._size):
            image = color_jitter(image, min_value=None, max_value=None)
        self._profile_img(image, "ready")
        crops = [self.prepare(c, size=self._part_size) for c in im_obj.visible_crops(self.ratio)]
        return image, np.stack(crops), label - self.label_shift, self._get("zoom", im_obj.uuid)


class ImagesSeen:
    """Poses as a number in the reports, and has its value only once they are averaged."""

    ndim = 0
    count = 0

    def __add__(self, other):
        return self

    __radd__ = __mul__ = __rmul__ = __add__

    def __truediv__(self, other):
        count, self.count = self.count, 0
        return count


class TwoViews(SeparateModelClassifier):
    def __init__(self, *args, class_weights, **kwargs):
        super().__init__(*args, **kwargs)
        self.class_weights, self.seen = class_weights, [ImagesSeen(), ImagesSeen()]
        self.add_persistent("calls", 0)

    @property
    def output_size(self):
        return 4 * self.feat_size

    def load_model(self, weights_file, n_classes, **kwargs):
        super().load_model(weights_file, n_classes, **kwargs)
        self.separate_model.reinitialize_clf(self.n_classes, self.output_size)

    def forward(self, images, crops, labels, zooms):
        layer = self.model.meta.feature_layer
        parts = F.concat([self.separate_model(c, layer_name=layer) for c in crops.swapaxes(0, 1)])
        logits = self.model(images) + self.separate_model.clf_layer(parts)
        loss = self.loss(logits, labels, class_weight=self.class_weights)
        seen = self.seen[chainer.config.train]
        seen.count += len(labels)
        self.calls += chainer.config.train
        self.report(loss=loss, accu=self.model.accuracy(logits, labels), seen=seen)
        return loss


class Tuner(finetuner.DefaultFinetuner):
    def __init__(self, *args, fold, **kwargs):
        self.fold = fold
        super().__init__(*args, **kwargs)

    def read_annotations(self):
        args = AnnotationArgs(self.info_file, self.dataset_name, self.part_type, None, self.fold)
        self.annot = Notes.new(args, load_strict=False)

    def init_classifier(self, **kwargs):
        counts = np.bincount(self.train_data.labels)
        super().init_classifier(class_weights=(counts.min() / counts).astype("f"), **kwargs)


class Reports(Trainer):
    def reportables(self, opts):
        keys = ["main/accu", self.eval_name("main/accu")]
        return keys, {"accu": keys}


def main(argv):
    common = FineTuneParser(add_help=False, nologging=True)
    common.add_args([Arg.int("--fold", default=0)], group_name="Data")
    parser = BaseParser(nologging=True)
    modes = parser.add_subparsers(dest="mode")
    modes.add_parser("evaluate", parents=[common])
    own = [Arg.int("--update_size", default=-1), Arg.flag("--no_sacred"), Arg.int("--oversample")]
    modes.add_parser("train", parents=[common]).add_args(own, group_name="Training")
    args = parser.parse_args(argv)
    if args.mode == "evaluate":
        populate_args(args, ignore=["mode", "load", "batch_size"], fc_params=["fc/b"])

    sums = args.mode == "train" and args.update_size > args.batch_size
    sampling = {"sampling_type": mixins.SamplingType.oversample, "sampling_count": args.oversample}
    tuner = finetuner.FinetunerFactory(default=Tuner)(
        opts=args,
        experiment_name="two views",
        manual_gc=True,
        classifier_cls=TwoViews,
        classifier_kwargs={"only_head": args.only_head},
        model_kwargs={"pooling": args.pooling},
        dataset_cls=Photos,
        dataset_kwargs_factory=lambda subset: sampling if args.oversample else {},
        updater_cls=MiniBatchUpdater if sums else StandardUpdater,
        updater_kwargs={"update_size": args.update_size} if sums else {},
    )
    tuner.profile_images()
    if args.mode == "train":
        tuner.run(opts=args, trainer_cls=Reports)
    else:
        tuner.evaluate("scores.yml", force=True)
    return tuner


if __name__ == "__main__":
    main(None)
