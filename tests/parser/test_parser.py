import sys

import pytest
import yaml
from cvargparse import Arg

from cvfinetune.errors import UserError
from cvfinetune.parser import FineTuneParser, default_factory

BASE = "data.yml CUB200 GLOBAL -mt cvmodelz.ResNet50"


def parse(text="", base=BASE, extra=()):
    return FineTuneParser(default_factory(extra)).parse_args(f"{base} {text}".split())


def test_the_old_defaults():
    old = {
        "gpu": [-1], "label_shift": 1, "n_jobs": 0, "input_size": 224, "optimizer": "sgd",
        "batch_size": 32, "epochs": 30, "learning_rate": 0.01, "lr_shift": 10, "decay": 5e-4,
        "lr_decrease_rate": 0.1, "lr_target": 1e-5, "cosine_schedule": -1, "output": ".out",
        "augmentations": ["random_crop", "random_flip", "color_jitter"], "seed": None,
    }  # fmt: skip
    assert {name: getattr(parse(), name) for name in old} == old


def test_a_script_can_write_the_result_as_yaml():
    values = vars(parse("--input_size 32 --part_input_size 32 -o run"))
    assert yaml.safe_load(yaml.safe_dump(values)) == yaml.safe_load(yaml.dump(values)) == values


def test_values():
    opts = parse(
        "-g0 --input_size infer_big --brightness_jitter 0.2 --ema --resume --augmentations"
    )
    assert (opts.gpu, opts.input_size, opts.brightness_jitter) == ([0], 448, 0.2)
    assert (opts.ema, opts.resume, opts.augmentations) == (0.999, "", [])
    assert parse("-g -1").gpu == [-1]


@pytest.mark.parametrize("shares", [["0.2", "0.3", "0.5"], ["(0.2, 0.3, 0.5)"]])
def test_phase_ratio(shares):
    opts = FineTuneParser().parse_args(
        [*BASE.split(), "--schedule=tri_stage", "--phase_ratio", *shares]
    )
    assert opts.phase_ratio == [0.2, 0.3, 0.5]


def test_the_command_line_wins_over_a_config(tmp_path):
    (config := tmp_path / "config.yml").write_text(
        "{data: d.yml, dataset: A, parts: GLOBAL, model_type: cvmodelz.ResNet18, epochs: 5, "
        "batch_size: 8, learning_rate: 1e-4, own: 2.5, ema: true, finetune_keywords: {res5: 5e-2}}"
    )
    opts = parse(f"--config {config} -e 30", base="", extra=[Arg.float("--own")])
    assert (opts.dataset, opts.epochs, opts.batch_size, opts.learning_rate) == ("A", 30, 8, 1e-4)
    assert (opts.own, opts.ema, opts.finetune_keywords) == (2.5, 0.999, ["res5=0.05"])
    assert parse(f"--config {config}", extra=[Arg.float("--own")]).dataset == "CUB200"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 3", "'epochs'"),
        ("epochs: many", "epochs"),
        ("[1]", "map"),
        ("only_head: x", "true"),
    ],
)
def test_a_bad_config_is_named(text, message, tmp_path):
    (config := tmp_path / "config.yml").write_text(text)
    with pytest.raises(UserError, match=f"config.yml.*{message}"):
        parse(f"--config {config}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("--pct_start 0.3", "--pct_start"),
        ("--schedule one_cycle -lrs 3", "--lr_shift"),
        ("--schedule constant --cosine_schedule 2", "--cosine_schedule"),
        ("--cosine_schedule 2 -lrd 0.5", "--lr_decrease_rate"),
        ("--warm_up 1 --only_head", "--warm_up"),
        ("--update_size 48", "multiple"),
        ("-opt adam --nesterov", "--nesterov"),
        ("--finetune_factor 0.5", "--finetune_keywords"),
        ("--load a --load_parts head=b", "--load_parts"),
        ("--load a --from_scratch", "--from_scratch"),
        ("--unfreeze a=1 a=2", "twice"),
        ("-mt cvmodelz.Resnet51", "cvmodelz.ResNet"),
    ],
)
def test_contradictions_are_refused(text, message):
    with pytest.raises(UserError, match=message):
        parse(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("-b 0", "--batch_size"),
        ("-lr nan", "--learning_rate"),
        ("-opt adamm", "'adam'"),
        ("--unfreeze res5", "KEYWORD=EPOCH"),
        ("--input_size big", "infer_big"),
        ("--lerning_rate 1", "'--learning_rate'"),
    ],
)
def test_bad_values_name_their_flag(text, message, capsys):
    with pytest.raises(SystemExit):
        parse(text)
    assert message in capsys.readouterr().err


def test_help_needs_no_chainer(jobs):
    result = jobs.call([sys.executable, "-X", "importtime", "-m", "cvfinetune", "train", "--help"])
    assert "--finetune_keywords" in result.stdout
    assert "chainer" not in result.stderr
