"""TensorBoard and Sacred, through their real libraries."""

import json
import struct
import sys

import matplotlib.pyplot as plt
import mongomock
import pymongo
import pytest
from tensorboardX.proto.event_pb2 import Event

from cvfinetune.errors import UserError
from cvfinetune.finetuner import DefaultFinetuner
from cvfinetune.utils.sacred import Experiment, SacredPlotter

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:pkg_resources")


@pytest.fixture(autouse=True)
def quick_host_info(monkeypatch):
    monkeypatch.setattr("sacred.SETTINGS.HOST_INFO.INCLUDE_CPU_INFO", False)
    monkeypatch.setattr("sacred.SETTINGS.HOST_INFO.INCLUDE_GPU_INFO", False)


def scalars(folder, tag):
    (path,) = folder.iterdir()
    data = path.read_bytes()
    while data:  # a length and its checksum, the event and its checksum
        (length,) = struct.unpack("<Q", data[:8])
        event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
        yield from ((event.step, v.simple_value) for v in event.summary.value if v.tag == tag)


def test_both_get_the_log_once_and_change_no_result(jobs):
    plain = jobs.train("--no_sacred")
    assert not [name for name in plain.files if name.startswith(("sacred", "tensorboard"))]
    jobs.train("-e 1 --tensorboard -o run")
    flags = "--tensorboard --sacred -o run --resume"
    run = jobs.train(flags, cls=DefaultFinetuner, experiment_name="birds", no_sacred=True)
    assert run.same_weights(plain)

    losses = [row["val/main/loss"] for row in run.log]
    steps, values = zip(*scalars(run.path / "tensorboard", "val/main/loss"), strict=True)
    assert (steps, values) == ((5, 10), pytest.approx(losses))
    record, config, metrics = (
        json.loads((run.path / f"sacred/1/{name}.json").read_text())
        for name in ("run", "config", "metrics")
    )
    assert (record["status"], record["experiment"]["name"]) == ("COMPLETED", "birds")
    assert (config["model_type"], config["seed"]) == ("tiny.Net", 1)
    assert (metrics["val/main/loss"]["steps"], metrics["val/main/loss"]["values"]) == (
        [1, 2],
        losses,
    )


def test_sacred_records_a_failure(jobs):
    with pytest.raises(UserError, match="learning_rate"):
        jobs.train("-lr 1e30 --sacred records")
    assert json.loads((jobs.folder / "records/1/run.json").read_text())["status"] == "FAILED"


@pytest.mark.parametrize(
    ("flag", "module"), [("tensorboard", "tensorboardX"), ("sacred", "sacred")]
)
def test_a_missing_library_names_its_extra(jobs, monkeypatch, flag, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=rf"\.\[{flag}\]"):
        jobs.train(f"--{flag} -o run")
    assert not (jobs.folder / "run").exists()


def test_a_script_that_expects_sacred_is_told_how_to_get_it(jobs, caplog):
    jobs.build(cls=DefaultFinetuner, no_sacred=False)
    assert "--sacred mongodb" in caplog.text
    with pytest.raises(UserError, match="--no_sacred"):
        jobs.build("--sacred --no_sacred")


def test_the_plotter_shows_each_runs_last_value(monkeypatch):
    monkeypatch.setattr(pymongo, "MongoClient", mongomock.MongoClient)
    monkeypatch.setenv("MONGODB_DB_NAME", "birds")
    plotter = SacredPlotter(Experiment.get_creds())
    for n, (rate, status) in enumerate([(1, "COMPLETED"), (1, "RUNNING"), (2, "COMPLETED")]):
        plotter.client.birds.runs.insert_one({"_id": n, "config": {"lr": rate}, "status": status})
        plotter.client.birds.metrics.insert_one(
            {"run_id": n, "name": "val/main/f1", "values": [9, n]}
        )
    (axes,) = plotter.plot(["f1"], [1, 2, 3], lambda lr: {"config.lr": lr}, "{} {}".format)
    assert [label.get_text() for label in axes.get_xticklabels()] == ["1 [0]", "2 [2]"]
    plt.close(axes.figure)
