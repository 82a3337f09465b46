"""Runs with -g 0 on the real CuPy, over a CUDA that computes nothing. In order, in one process:

python -m pytest -p tests.support.absent_gpu tests/gpu/dry_runs.py
"""

import os
import signal

import chainer
import chainer.functions as F
import chainer.links as L
import cupy
import numpy as np
import pytest

import cvfinetune
from cvfinetune import _ranks, kernels
from cvfinetune.finetuner import Finetuner
from cvfinetune.kernels._checks import CASES, TOLERANCES, compare
from cvfinetune.kernels.cudnn import _library
from cvfinetune.models import ModelFactory
from cvfinetune.models._vit import VisionTransformer
from tests.support import absent_gpu

FEATURES = (
    "--finetune_keywords conv1=0.5 --unfreeze conv1=1 --layer_decay 0.8 --grad_clip 1 --ema "
    "--decay 0.01 --update_size 8 --class_weights balanced --label_smoothing 0.1 --mixup --cutmix"
)


def calls(name):
    return [arguments for called, arguments in absent_gpu.cudnn_calls if called == name]


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("precision", TOLERANCES)
def test_every_unit(gpu, backend, precision):
    on_back_end = [compare(name, gpu, precision)[1] for name in CASES]
    assert sum(on_back_end) == (9 if backend == "cudnn" else 0)


class StopsAtStep2(Finetuner):
    def new_trainer(self, **kwargs):
        trainer = super().new_trainer(**kwargs)
        trainer.extend(lambda t: t.updater.iteration == 2 and signal.raise_signal(signal.SIGTERM))
        return trainer


def test_a_run_resumes_predicts_and_exports(jobs, data_yml):
    flags = FEATURES, "-g 0 --backend cudnn --deterministic -opt adamw -o run -j 1"
    with pytest.raises(SystemExit):
        jobs.train(*flags, cls=StopsAtStep2)
    run = jobs.train(*flags, "--resume")
    assert [row["epoch"] for row in run.log] == [1, 2]
    described = run.yaml("meta/versions.yml")["backend"]
    assert described.startswith(f"{_library.version()} (deterministic algorithms), No GPU, CuPy ")
    predictor = cvfinetune.load(run.path, gpu=0)
    assert len(predictor.evaluate(data_yml.parent / "val").outcomes) == 9


@pytest.mark.parametrize(
    "flags",
    [
        "-opt sgd --precision tf32",
        "-opt sgd --nesterov --l1_loss --decay 0.01",
        "-opt rmsprop --pooling max -mt cvmodelz.ResNet18 --input_size 32 -b 9",
        "-opt adam --precision mixed --backend cudnn",
    ],
)
def test_optimizers_and_precisions(jobs, flags):
    tuner = jobs.build("-g 0 -e 1", flags)
    tuner.run()
    assert tuner.updater.epoch == 1
    assert all(isinstance(param.array, cupy.ndarray) for param in tuner.clf.params())


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("vit", 24),
        ("cvmodelz.InceptionV3", 75),
        ("chainercv2.resnet18", 32),
        ("cvmodelz.VGG16", 32),
    ],
)
def test_other_models(gpu, name, size):
    if name == "vit":
        shape = {"width": 8, "depth": 1, "heads": 2, "hidden": 8, "patch": 8, "grid": 2}
        model = VisionTransformer(3, **shape, gated=True, layer_scale=True, pool_patches=True)
    else:
        model = ModelFactory.new(name, n_classes=3)
    model.to_device(gpu)
    for backend, precision in (("chainer", "fp32"), ("chainer", "mixed"), ("cudnn", "mixed")):
        model.cleargrads()
        with kernels.using_backend(backend), kernels.using_precision(precision, cupy):
            y = model(cupy.zeros((2, 3, size, size), "f"))
            F.softmax_cross_entropy(y, cupy.zeros(2, "i")).backward()
        assert {array.dtype.name for array in (y, *(p.grad for p in model.params()))} == {"float32"}


def test_ranks_exchange_through_nccl(gpu):
    pytest.importorskip("mpi4py.MPI")
    ranks = _ranks._MPIRanks(_ranks._new_communicator(on_gpu=True))
    link = L.Linear(3, 4).to_device(gpu)
    ranks.share_weights(link)
    ranks.average([link.W.array, link.b.array])
    assert ranks.comm.nccl_comm.allReduce.call_args.args[2] == 16


@pytest.mark.parametrize("backend", ["cudnn"], indirect=True)
@pytest.mark.parametrize(
    ("precision", "deterministic", "math"),
    [("fp32", True, "FMA"), ("tf32", False, "DEFAULT"), ("mixed", False, "TENSOR_OP")],
)
def test_algorithms_are_chosen_once(gpu, backend, precision, deterministic, math):
    conv = L.Convolution2D(5, 6, 2).to_device(gpu)
    absent_gpu.cudnn_calls.clear()
    with (
        kernels.using_precision(precision, cupy, deterministic=deterministic),
        cupy.cuda.Stream() as stream,
    ):
        for _ in range(3):
            F.sum(
                kernels.conv_unit(chainer.Variable(cupy.zeros((2, 5, 4, 4), "f")), conv)
            ).backward()
        uses_tf32 = (
            cupy._core.get_compute_type("f") == cupy._core._routines_linalg.COMPUTE_TYPE_TF32
        )
    assert uses_tf32 == (precision == "tf32")
    assert {arguments[1] for arguments in calls("SetStream")} == {stream.ptr} != {0}
    for direction in _library.DIRECTIONS:
        assert len(calls(f"FindConvolution{direction}AlgorithmEx")) == (not deterministic)
        launches = calls(f"Convolution{direction}")
        assert [arguments[7] for arguments in launches] == [1 if deterministic else 3] * 3
        used = np.zeros(1, np.int32)
        descriptor = absent_gpu.c_void_p(launches[0][6])
        _library.call("GetConvolutionMathType", descriptor, used.ctypes)
        assert used[0] == getattr(_library, f"{math}_MATH")


@pytest.mark.parametrize("backend", ["cudnn"], indirect=True)
def test_a_refusal_is_said_once_and_the_links_take_over(gpu, backend, monkeypatch, caplog):
    monkeypatch.setattr(absent_gpu, "refused", {"GetConvolutionBackwardFilterWorkspaceSize"})
    conv = L.Convolution2D(7, 6, 2).to_device(gpu)
    for side in (4, 5, 4):
        y = kernels.conv_unit(cupy.zeros((2, 7, side, side), "f"), conv)
        assert y.creator.label == "ReLU"
    (record,) = caplog.records
    assert "cudnnConvolutionBackwardFilter has no algorithm" in record.message


def test_the_kernels_that_all_this_launched_compile():
    everything = os.environ.get("COMPILE_CUPY_KERNELS")  # its own take minutes
    names = absent_gpu.compile_kernels(
        lambda name: everything or name.startswith("cupy_batched") or not name.startswith("cupy")
    )
    print(len(names), "kernels:", *sorted(set(names)))
    expected = "adam momentum_sgd nesterov_ag rmsprop im2col col2im max_pool_2d_bwd dropout_fwd"
    expected += " div_by_size cupy_batched_pack_params cvfinetune_finish cvfinetune_variance"
    assert all(any(name.startswith(part) for name in names) for part in expected.split())
