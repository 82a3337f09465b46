"""The finetuners that scripts for cvfinetune 0.12 name."""

import argparse
import dataclasses
import gc
import inspect
import logging
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import chainer

from cvfinetune._seeding import globals_restored
from cvfinetune._storage import RunFolder, write_yaml
from cvfinetune.data import Annotations, Loader, check_images
from cvfinetune.errors import UserError, nearest
from cvfinetune.finetuner import Finetuner, Start, plan_start, set_input
from cvfinetune.legacy._loss import OldCrossEntropy
from cvfinetune.legacy._prepare import OldPrepare
from cvfinetune.optimizer_hooks import averaged_weights
from cvfinetune.options import FLAGS, Options, own_flags, without_own

_logger = logging.getLogger(__name__)


class DefaultFinetuner(Finetuner):
    """What `FinetunerFactory` builds: `Finetuner`, with the names and the order of 0.12.

    A subclass overrides `read_annotations`, `load_weights` or an `init_*` method. The factory gives
    each keyword-only parameter of its constructor the option of that name. In turn, a keyword
    that names an option replaces its value.
    """

    _cross_entropy = OldCrossEntropy

    def __init__(
        self,
        opts: Any = None,
        *,
        config: dict[str, Any] | None = None,
        experiment_name: str | None = None,
        manual_gc: bool = False,
        no_sacred: bool | None = None,
        feature_model: str | None = None,
        weight_decay: float | None = None,
        load_headless: bool | None = None,
        eps: float | None = None,
        **kwargs: Any,
    ) -> None:
        if opts is None or isinstance(opts, Options):
            opts = argparse.Namespace(**vars(opts) if opts else config or {})
        self.config: dict[str, Any] = vars(opts)
        self.experiment_name, self.manual_gc = experiment_name, manual_gc
        self.feature_model = feature_model

        parts = _keyword_only(Finetuner) - FLAGS.keys()
        for name in kwargs.keys() - parts - FLAGS.keys():
            hint = nearest(name, parts | FLAGS.keys())
            raise UserError(f"{type(self).__name__} takes no keyword {name!r}. {hint}")
        given = {name: kwargs.pop(name) for name in kwargs.keys() - parts}
        for name in ("model_kwargs", "classifier_kwargs", "optimizer_kwargs"):
            kwargs[name] = dict(kwargs.get(name) or {})
        renamed = {"decay": weight_decay, "headless": load_headless}
        renamed["pooling"] = kwargs["model_kwargs"].pop("pooling", None)
        self.config |= given | {name: value for name, value in renamed.items() if value is not None}
        if eps is not None and self.config.get("optimizer", "sgd") != "sgd":
            kwargs["optimizer_kwargs"].setdefault("eps", eps)
        _check_sacred(self.config, no_sacred)
        super().__init__(opts, **kwargs)

    @classmethod
    def extract_kwargs(cls, opts: Any) -> dict[str, Any]:
        """The options that the constructors of this class and its bases ask for by name."""
        values = vars(opts)
        ours = without_own(values).keys() & FLAGS.keys()  # these act through the options
        wanted = _keyword_only(DefaultFinetuner) - ours - {"config"}
        for base in set(cls.__mro__) - set(DefaultFinetuner.__mro__):
            wanted |= _keyword_only(base)
        return {name: values[name] for name in wanted & values.keys()}

    @property
    def loss_func(self) -> Any:
        """The loss that the options describe."""
        return self._loss

    @property
    def prepare(self) -> Any:
        model = self.model
        if model.variant in ("slim", "chainercv2") or self.options.changed("prepare_type"):
            return OldPrepare(model.preprocessing, self.options.center_crop_on_val)
        return model.prepare

    def read_annotations(self) -> Any:
        """Sets `annot`. An override may return nothing, and set it to an object of `cvdatasets`."""
        annotations = super().read_annotations()
        self.annot = getattr(self.dataset_cls, "adopt_annotations", lambda a: a)(annotations)
        self._checked: Annotations | None = annotations
        return annotations

    def init_model(self) -> None:
        """Sets `model`."""
        self.model = self.new_model()

    def init_datasets(self) -> None:
        """Sets `train_data` and `val_data`."""
        self._make_datasets()

    def new_dataset(self, subset: Any) -> Any:
        """The "train" or the "test" images, or with None all."""
        if not (self._has_own_dataset and hasattr(self.annot, "new_dataset")):
            return super().new_dataset(subset)
        self.dataset_cls.label_shift = self._label_shift
        return self.annot.new_dataset(subset, self.dataset_cls, **self._dataset_kwargs(subset))

    def init_iterators(self) -> None:
        """Sets `train_iter` and `val_iter`."""
        self.train_iter = self._iterator_of_run(self.train_data, train=True)
        self.val_iter = self._iterator_of_run(self.val_data, train=False)

    def new_iterator(self, ds: Any, **kwargs: Any) -> tuple[Any, int]:  # type: ignore[override]
        """An iterator, the dataset's own if it makes one, and its batches in an epoch."""
        if hasattr(ds, "new_iterator"):
            return ds.new_iterator(**kwargs)
        loader = Loader(ds, **{"seed": self.options.seed, **kwargs})
        return loader, loader.batches_per_epoch

    def init_classifier(self, **kwargs: Any) -> None:
        """Sets `clf`. The keywords go to its constructor."""
        self.classifier_kwargs |= kwargs
        self.classifier_kwargs.setdefault("loss_func", self.loss_func)
        self.clf = self.new_classifier()

    def load_weights(self) -> None:
        """Through the classifier's `load`, if a script has overridden that of `cvmodelz`."""
        weights = self._find_weights(self.clf) if self.options.load_parts else self._found
        if getattr(self.clf, "has_own_loading", False):
            self.clf.load(
                weights,
                n_classes=self.model.n_classes if self._keeps_head else self.n_classes,
                finetune=weights is not None and not self._keeps_head,
                path="",  # the weights are those below --load_path already
                strict=self._loads_strictly,
                headless=self.options.headless and not self._keeps_head,
            )
        elif weights:
            weights.load_into(self.clf, keep_head=self._keeps_head, strict=self._loads_strictly)

    def init_optimizer(self) -> None:
        """Sets `opt`, with its hooks."""
        self._make_optimizer()
        only_head = self.options.only_head or getattr(self.clf, "_only_head", False)
        if only_head and not self.options.unfreeze and hasattr(self.clf, "enable_only_head"):
            self.clf.enable_only_head()

    def init_updater(self) -> None:
        """Sets `updater`."""
        self.updater = self.new_updater()

    def init_evaluator(self, default_name: str = "val") -> None:
        """Sets `evaluator`, which reports under `default_name`."""
        self.evaluator = self.new_evaluator()
        self.evaluator.default_name = default_name

    def new_trainer(self, **kwargs: Any) -> Any:
        trainer = self._new_trainer(self.trainer_cls, self.opts, **kwargs)
        trainer.experiment_name = self.experiment_name
        if self.manual_gc:
            trainer.extend(lambda _: gc.collect(), name="collect_garbage", trigger=(1, "epoch"))
        return trainer

    def _new_trainer(self, trainer_cls: Any, opts: Any, *args: Any, **kwargs: Any) -> Any:
        return trainer_cls(
            *args, opts=opts, updater=self.updater, evaluator=self.evaluator, **kwargs
        )

    def evaluate(self, eval_fpath: str | Path | None = None, *, force: bool = False) -> None:
        """Validate, and write the metrics as YAML. A file that exists stays, unless `force`."""
        path = Path(eval_fpath or RunFolder(self.options.output).evaluation)
        if self._ranks.from_first(path.exists) and not force:
            _logger.warning("%s exists already, so nothing is evaluated.", path)
            return
        with self._computing(), averaged_weights(self.opt):
            metrics = {name: float(value) for name, value in self.evaluator().items()}
        self.val_iter.finalize()
        if self._ranks.is_first:
            write_yaml(path, metrics)
            _logger.info("The metrics are in %s", path)

    def profile_images(self, train: bool = True) -> None:
        """Log the steps of one example, for a Dataset with `ImageProfilerMixin`."""
        dataset = self.train_data if train else self.val_data
        with (
            dataset.enable_img_profiler(),
            globals_restored(),
            chainer.using_config("train", train),
        ):
            dataset[0]

    def _plan_start(self) -> Start:
        resumes_itself = "resume" in own_flags(self.config) and bool(self.config.get("resume"))
        if not (resumes_itself or self.options.load):
            return super()._plan_start()
        # A script may name a used folder and only `evaluate`. If it trains, `run` refuses that.
        start = plan_start(dataclasses.replace(self.options, only_eval=True))
        if resumes_itself:
            start.in_place = True
        return start

    def _read_data(self) -> Annotations:
        options = self.options
        self.info_file, self.dataset_name, self.part_type = (
            options.data,
            options.dataset,
            options.parts,
        )
        self.model_type, self._label_shift = options.model_type, options.label_shift
        self._batch_size, self._n_jobs = options.batch_size, options.n_jobs
        self._clf_creator = SimpleNamespace(cls=self.classifier_cls, kwargs=self.classifier_kwargs)

        self.annot, self._checked = None, None
        returned = self.read_annotations()
        if returned is not None and returned is not self._checked:  # as a `Finetuner` overrides it
            self.annot = returned
        annotations = getattr(self.annot, "core", self.annot)
        if annotations is not self._checked:
            annotations = check_images(annotations, skip_bad=options.skip_bad_images)
            if hasattr(self.annot, "use_split_of"):
                self.annot.use_split_of(annotations)
        return annotations

    def _use_split(self, annotations: Annotations) -> None:
        super()._use_split(annotations)
        if hasattr(self.annot, "use_split_of"):
            self.annot.use_split_of(annotations)
        elif isinstance(self.annot, Annotations):
            self.annot = annotations

    def _make_parts(self) -> None:
        """Datasets come before the classifier here, so the weights tell their meaning early."""
        self.init_model()
        self._found = self._find_weights(chainer.Chain(model=self.model))
        if self._found:
            self._found.configure(self.model, keep_head=self._keeps_head)
        self._settle_input(self.model)
        self.init_datasets()
        self.init_iterators()
        self.init_classifier()
        self.load_weights()
        self._settle_input(self.clf)
        self._found = None
        self._finish_classifier()
        self.init_optimizer()
        self.init_updater()
        self.init_evaluator()

    def _settle_input(self, target: chainer.Link) -> None:
        self.options = Options.of(self.opts)  # an override may have changed `config`
        images = self._of_images(self.model)
        set_input(target, self._found, self.options, keep_head=self._keeps_head, **images)
        self._settle_sizes()

    def _name_rows(self) -> None:
        # A script that sizes the head itself, as for a hierarchy, has rows that are not its labels.
        if self.n_classes == super().n_classes or self.options.class_weights:
            super()._name_rows()

    def _crops_centre(self, model: Any) -> bool:
        """0.12 squashed for its ResNets and VGGs, and left the flag to the script's Dataset."""
        return super()._crops_centre(model) and not (
            self._has_own_dataset and model.variant == "caffe"
        )

    def _iterator_of_run(self, dataset: Any, train: bool) -> Any:
        plain = super().new_iterator(dataset, train)
        if type(plain) is not Loader:  # from iterator_cls
            return plain
        sizes = {"batch_size": plain.batch_size, "n_jobs": plain.n_jobs}
        iterator, _ = self.new_iterator(dataset, **sizes, repeat=train, shuffle=train)
        if isinstance(iterator, Loader):
            iterator.seed, iterator.rank, iterator.n_ranks = plain.seed, plain.rank, plain.n_ranks
        elif self._ranks.size > 1:
            raise UserError("MPI needs an iterator derived from cvfinetune.data.Loader.")
        return iterator


class MPIFinetuner(DefaultFinetuner):
    """Joins the MPI job even where no launcher is seen."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "mpi": True})


def _keyword_only(cls: Any) -> set[str]:
    parameters = inspect.signature(cls.__init__).parameters.values()
    return {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}


def _check_sacred(values: dict[str, Any], no_sacred: bool | None) -> None:
    """0.12 used Sacred unless told not to, so `no_sacred=True` only says what is the default."""
    is_on = without_own(values).get("sacred") is not None
    if is_on and values.get("no_sacred"):
        raise UserError("--sacred and --no_sacred contradict each other. Give one.")
    if no_sacred is False and not is_on:
        _logger.warning("Sacred is off. For 0.12's observer, give --sacred mongodb.")
