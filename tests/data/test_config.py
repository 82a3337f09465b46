from pathlib import Path

import pytest

from cvfinetune.data import DataConfig
from cvfinetune.errors import UserError

TEXT = """\
BASE_DIR: base
DATA_DIR: sets
MODEL_DIR: models
MODELS:
  cvmodelz.ResNet50:
    folder: resnet
    class_key: resnet
    weights:
      imagenet: model.npz
  cvmodelz.InceptionV3:
    weights: {inat: inat.npz}
  unused: [1, 2]
DATASETS:
  _base: &base
    annotation_type: FILE_LIST
    n_classes: 3
  BIRDS:
    <<: *base
    folder: birds
    annotations: ORIGINAL
  BROKEN: {foldr: x}
PART_TYPES:
  GLOBAL: {feature_suffix: ""}
  UNI2x2: {is_uniform: true, rescale_size: !!int -1, scales: [0.5]}
PARTS: []
"""


@pytest.fixture
def config(tmp_path):
    def read(old="", new=""):
        assert old in TEXT
        (tmp_path / "data.yml").write_text(TEXT.replace(old, new))
        return DataConfig.read(tmp_path / "data.yml")

    return read


def test_paths_are_relative_to_the_file_and_only_selected_entries_count(config, tmp_path, caplog):
    entry = config().dataset("BIRDS")
    assert entry.root == tmp_path / "base/sets/birds/ORIGINAL"
    assert (entry.annotation_type, entry.n_classes) == ("FILE_LIST", 3)
    assert config().weights_path("cvmodelz.ResNet50") == tmp_path / "base/models/resnet/model.npz"
    assert not caplog.records


@pytest.mark.parametrize(("written", "below_home"), [("~/x", "x"), ("~", ".")])
def test_home_folder(config, written, below_home):
    root = config("BASE_DIR: base", f"BASE_DIR: {written}").dataset("BIRDS").root
    assert root == Path.home() / below_home / "sets/birds/ORIGINAL"


@pytest.mark.parametrize("folder", ["2024", "2024-05-01", r"a\b"])
def test_folder_names_that_yaml_or_windows_read_otherwise(config, tmp_path, folder):
    root = config("ORIGINAL", folder).dataset("BIRDS").root
    assert root == tmp_path / "base/sets/birds" / folder.replace("\\", "/")


@pytest.mark.parametrize("written", ["3.0", "'3'", "3e0"])
def test_numbers_may_be_spelt_otherwise(config, written):
    assert config("n_classes: 3", f"n_classes: {written}").dataset("BIRDS").n_classes == 3


def test_a_parts_entry_can_move_the_whole_images(config):
    changed = config("PARTS: []", "PARTS: {BIRDS_GLOBAL: {annotations: SMALL}}")
    assert changed.dataset("BIRDS").root.name == "SMALL"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("DATA_DIR", "DATADIR", "'DATADIR'.*'DATA_DIR'"),
        ("n_classes", "n_clases", r"DATASETS\.BIRDS in .*data\.yml.*'n_clases'.*'n_classes'"),
        ("FILE_LIST", "FILELIST", "'FILELIST'.*'FILE_LIST'"),
        ("  BIRDS:", "  BIRD:", "'BIRDS'.*'BIRD'"),
        ("n_classes: 3", "n_classes: many", "n_classes must be a whole number"),
        ("n_classes: 3", "n_classes: 0", "n_classes must be 1 or more"),
        ("folder: birds", "folder:", "needs a value for 'folder'"),
        ("ORIGINAL", "1.10", "annotations must be text"),
        (TEXT, "just words", "key: value"),
        ("    weights:\n", "    wieghts:\n", "'wieghts'.*'weights'"),
        ("imagenet:", "imagnet:", "'imagenet'.*'imagnet'"),
        ("ResNet50", "Resnet50", "Resnet50'.*ResNet50'"),
        ("cvmodelz.ResNet50", "ResNet50", r"'cvmodelz\.ResNet50'"),
    ],
)
def test_mistakes_name_the_key_and_the_nearest_valid_one(config, old, new, message):
    def select(changed):
        return changed.dataset("BIRDS"), changed.weights_path("cvmodelz.ResNet50")

    with pytest.raises(UserError, match=message):
        select(config(old, new))


def test_a_programs_own_key_gets_a_warning(config, caplog):
    assert config("PARTS: []", "NOTES: mine").dataset("BIRDS").n_classes == 3
    assert "'NOTES' has no effect" in caplog.text


def test_an_unknown_part_type_is_refused(config):
    with pytest.raises(UserError, match="Did you mean 'GLOBAL'"):
        config().dataset("BIRDS", "GLOBL")


def test_a_parts_entry_takes_the_place_of_its_part_type(config):
    special = "PARTS: {BIRDS_UNI2x2: {annotations: CS, scales: [-1], rescale_size: 427}}"
    entry = config("PARTS: []", special).dataset("BIRDS", "UNI2x2")
    assert (entry.root.name, entry.part_type) == ("CS", "UNI2x2")
    assert entry.part_arguments() == {"ratio": -1, "part_rescale_size": 427}


@pytest.mark.parametrize(
    "keys", ["is_uniform: true", "scales: [2]", "scales: half", "is_uniform: 2"]
)
def test_parts_of_no_possible_size_are_refused(config, keys):
    with pytest.raises(UserError, match=r"BIRDS.*(scales|is_uniform) must be"):
        config("PARTS: []", f"PARTS: {{BIRDS_X: {{{keys}}}}}").dataset("BIRDS", "X")


def test_only_imagenet_weights_may_be_unlisted(config, caplog):
    assert config().weights_path("cvmodelz.ResNet18", "imagenet") is None
    assert config().weights_path("cvmodelz.InceptionV3", "imagenet") is None
    assert config().weights_path("cvmodelz.InceptionV3", "inat").name == "inat.npz"
    for model in ("cvmodelz.ResNet18", "cvmodelz.ResNet50"):
        with pytest.raises(UserError, match=r"'inat'.*--pretrained_on"):
            config().weights_path(model, "inat")
    assert not caplog.records


def test_a_lookalike_model_entry_is_pointed_out(config, caplog):
    assert (
        config("cvmodelz.ResNet50", "cvmodels.ResNet50").weights_path("cvmodelz.ResNet50") is None
    )
    assert "'cvmodels.ResNet50' a typo" in caplog.text


def test_the_projects_own_file():
    top = Path(__file__).absolute().parents[2]
    config = DataConfig.read(top / "data.yml")
    assert config.dataset("CUB200").root == top / "datasets/CUB_200_2011"
    assert config.dataset("DIGITS").root == top / "demo/digits"
