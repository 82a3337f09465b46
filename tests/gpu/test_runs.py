"""Whole runs with -g 0, on each back end."""

import gc
import signal

import numpy as np
import pytest

import cvfinetune
from cvfinetune.cli import main
from cvfinetune.finetuner import Finetuner

pytestmark = pytest.mark.gpu
RESNET = "-mt cvmodelz.ResNet18 --input_size 64 -b 9"
FEATURES = (
    "-e 4 -opt adamw -lr 0.01 --schedule one_cycle --finetune_keywords conv1=0.5 --layer_decay 0.8 "
    "--unfreeze conv1=2 --grad_clip 1 --decay 0.01 --ema --mixup --update_size 8"
)


@pytest.fixture
def on_gpu(backend):
    return f"-g 0 --backend {backend}"


def assert_alike(run, on_cpu, tolerance):
    for row, expected in zip(run.rows, on_cpu.rows, strict=True):
        for key in expected.keys() - {"main/accuracy", "val/main/accuracy"}:
            assert row[key] == pytest.approx(expected[key], rel=tolerance, abs=tolerance), key
    weights = run.weights()
    for key, expected in on_cpu.weights().items():
        np.testing.assert_allclose(weights[key], expected, tolerance, tolerance, err_msg=key)


@pytest.mark.parametrize("optimizer", ["sgd", "sgd --nesterov", "rmsprop", "adam"])
def test_a_run_ends_where_it_does_on_the_cpu(jobs, on_gpu, optimizer):
    flags = f"-mt tiny.Plain -lr 0.01 -opt {optimizer}"
    assert_alike(jobs.train(flags, on_gpu), jobs.train(flags), 1e-4)


def test_resnet_ends_where_it_does_on_the_cpu(jobs, on_gpu, backend, data_yml):
    flags = RESNET, "-e 1 -opt sgd -lr 1e-3"
    run = jobs.train(*flags, on_gpu)
    assert_alike(run, jobs.train(*flags), 2e-3)
    assert run.yaml("meta/versions.yml")["backend"].lower().startswith(backend)
    here, there = (cvfinetune.load(run.path, gpu=n).embed(data_yml.parent / "val") for n in (0, -1))
    np.testing.assert_allclose(here, there, atol=1e-3)


def test_groups_and_a_schedule(jobs, on_gpu):
    flags = "-mt tiny.Plain --eps 1e-3", FEATURES
    assert_alike(jobs.train(*flags, on_gpu), jobs.train(*flags), 1e-3)


class StopsAtStep3(Finetuner):
    def new_trainer(self, **kwargs):
        trainer = super().new_trainer(**kwargs)
        trainer.extend(lambda t: t.updater.iteration == 3 and signal.raise_signal(signal.SIGTERM))
        return trainer


@pytest.mark.parametrize("precision", ["fp32", "mixed"])
@pytest.mark.parametrize("model", [FEATURES, f"{RESNET} -e 3"], ids=["tiny", "resnet"])
def test_deterministic_resume_is_exact(jobs, on_gpu, model, precision):
    flags = model, on_gpu, f"--deterministic --precision {precision}"
    unbroken = jobs.train(*flags)
    with pytest.raises(SystemExit):
        jobs.train("-o run", *flags, cls=StopsAtStep3)
    resumed = jobs.call(jobs.command("-o run --resume", *flags))  # it chooses algorithms anew
    assert resumed.returncode == 0, resumed.stderr
    assert jobs.at("run").same_weights(unbroken)
    assert jobs.at("run").rows == unbroken.rows


def test_mixed_precision_follows_fp32_and_learns(jobs, on_gpu):
    flags = "-mt tiny.Plain -opt sgd -lr 0.01"
    mixed, full = jobs.train(flags, on_gpu, "--precision mixed"), jobs.train(flags, on_gpu)
    assert_alike(mixed, full, 1e-2)
    assert not mixed.same_weights(full)
    run = jobs.train("-e 15 -opt adamw -lr 0.03 --precision mixed", on_gpu)
    assert run.log[-1]["val/main/accuracy"] == 1
    assert {a.dtype.name for a in run.weights().values() if a.ndim} == {"float32"}


def test_out_of_memory_names_the_flags(jobs, on_gpu, gpu):
    tuner, pool = jobs.build(RESNET, on_gpu), gpu.xp.get_default_memory_pool()
    gc.collect()  # earlier tests' arrays would make room
    pool.free_all_blocks()
    pool.set_limit(pool.total_bytes() + 2**20)
    try:
        with pytest.raises(ValueError, match=r"--batch_size.*--update_size"):
            tuner.run()
    finally:
        pool.set_limit(0)


def test_doctor(gpu, capsys):
    main(["doctor"])
    assert "cuDNN 9." in capsys.readouterr().out
