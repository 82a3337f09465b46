"""Messages name only what the caller can give, and options mean what they say."""

import re
import shutil
import sys
from pathlib import Path

import chainer
import numpy as np
import pytest
import yaml

import cvfinetune
from cvfinetune.cli import main
from cvfinetune.data import ImageDataset
from cvfinetune.errors import UserError
from cvfinetune.finetuner._start import resume_command
from cvfinetune.models import Classifier
from cvfinetune.options import Options
from cvfinetune.parser import FineTuneParser
from cvfinetune.preprocessing import Preprocessing

FLAG = r"(?<![\w-])--[a-z_]+"
TINY = "-mt tiny.Net --weights backbone.npz"


@pytest.fixture
def troubles(album, jobs):
    """Sources that are each refused with some advice."""
    jobs.train("-e 1 -o run")
    Path(album.colours("broken", red=3, green=3), "red/9.png").write_text("no picture")
    Path("lost.csv").write_text("path,label\na.png,red\nb.png,green\n")
    rows = [f"{p},{p.parent.name},{p.parent.name[0]}\n" for p in Path("broken").glob("*/[01].png")]
    Path("vague.csv").write_text("path,colour,letter\n" + "".join(rows))
    shutil.copytree("broken/green", "flat")
    return ["broken", "lost.csv", "vague.csv", "flat"]


@pytest.mark.parametrize("command", ["fit", "train", "lr-find", "check", "evaluate"])
def test_advice_names_only_flags_of_that_command(troubles, command, capsys, caplog):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    flags, advised = set(re.findall(FLAG, capsys.readouterr().out)), set()
    for source in troubles:
        words = {"check": source, "evaluate": f"run {source} -o scores"}
        try:
            main([command, *words.get(command, f"{source} {TINY} -o new").split()])
        except (UserError, SystemExit) as error:
            advised |= set(re.findall(FLAG, str(error)))
    advised |= set(re.findall(FLAG, caplog.text))
    assert {"--images", "--label_column"} <= advised <= flags


@pytest.mark.parametrize(
    ("source", "keyword"),
    [("broken", "skip_bad_images=True"), ("lost.csv", "images="), ("vague.csv", "label_column")],
)
def test_from_python_advice_names_keywords(troubles, album, source, keyword):
    with pytest.raises(UserError, match=keyword) as raised:
        album.fit(source, "new")
    assert not re.findall(FLAG, str(raised.value))


class WithError(Classifier):
    def evaluations(self, logits, labels):
        return {"mae": np.float32(self.loss(logits, labels).item())}


@pytest.mark.parametrize(
    ("flag", "best", "word"), [("", min, "least"), ("--monitor_mode max", max, "greatest")]
)
def test_the_best_epoch_of_an_error_is_its_least(jobs, caplog, flag, best, word):
    run = jobs.train(f"-e 4 --monitor val/main/mae {flag}", classifier_cls=WithError)
    assert (
        run.meta("clf_best.npz")["epoch"] == best(run.log, key=lambda r: r["val/main/mae"])["epoch"]
    )
    assert word in caplog.text


def test_load_says_which_weights_it_takes(jobs, caplog):
    flags = "-e 3 --val_fraction 0.3 --monitor val/main/loss --monitor_mode max"
    assert jobs.train(flags, "-o run").meta("clf_best.npz")["epoch"] < 3
    jobs.train("-e 1 --load run")
    assert re.search(r"Starting from run/checkpoints/\w+\.npz", caplog.text)
    assert "predict takes run/clf_final.npz" in caplog.text


def test_a_dataset_with_two_labels_keeps_the_class_names(jobs):
    class WithFamily(chainer.dataset.DatasetMixin):
        def __init__(self, uuids, annotations, **_):
            self.photos = ImageDataset(annotations, uuids, Preprocessing(16))

        def __len__(self):
            return len(self.photos)

        def get_example(self, i):
            image, species = self.photos[i]
            return image, species, np.int32(species > 0)

    class TwoLabels(Classifier):
        def forward(self, images, species, family):
            return super().forward(images, species)

    run = jobs.train("-e 1", dataset_cls=WithFamily, classifier_cls=TwoLabels)
    assert cvfinetune.load(run.path).class_names == ["blue", "green", "red"]


def test_the_resume_command_is_quoted_for_windows(monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", ["python", "train.py", r"C:\My photos", "a&b", "-e", "3"])
    monkeypatch.setattr(sys, "platform", "win32")
    command = resume_command(Options(data="photos", model_type="tiny.Net", output="run"), 1)
    assert command.endswith(r'train.py "C:\My photos" "a&b" -e 3 --resume')


def test_a_script_can_write_its_options_as_yaml(jobs):
    stored = yaml.safe_load(yaml.safe_dump(vars(FineTuneParser().parse_args(jobs.arguments()))))
    assert (stored["output"], stored["input_size"], stored["n_jobs"]) == (".out", 16, 0)
