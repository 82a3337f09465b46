"""fit with several sources, and on top of an earlier run."""

import shutil
from pathlib import Path

import pytest

import cvfinetune
from cvfinetune.cli import main
from cvfinetune.errors import UserError


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_new_classes_need_no_old_photos(album):
    album.colours("all", red=45, green=12, blue=12)
    album.colours("fresh", red=6, green=6, blue=6)
    at_once = album.fit("all", "at_once", only_head=True).evaluate("fresh").accuracy
    Path("new").mkdir()
    shutil.move("all/blue", "new/blue")
    album.fit("all", only_head=True)
    shutil.rmtree("all")
    before = contents("run")

    main(["fit", "new", "--from", "run", "-o", "more"])

    model = cvfinetune.load("more")
    assert model.class_names == ["green", "red", "blue"]
    assert model.evaluate("fresh").accuracy >= at_once > 0.8
    assert contents("run") == before
    for flags in (["-o", "run", "--overwrite"], ["-o", "other", "--input_size", "24"]):
        with pytest.raises(UserError, match="--from"):
            main(["fit", "new", "--from", "run", *flags])
    assert contents("run") == before
    main(["fit", "new", "--from", "run", "-o", "more", "--resume"])


def test_several_sources_are_joined_without_what_is_set_apart(album, caplog):
    album.colours("first", red=6, green=6)
    album.colours("second", red=3, _unsure=2, blue=6)
    shutil.copy("first/red/0.png", "second/red/again.png")
    shutil.copy("first/red/1.png", "second/blue/wrong.png")

    model = album.fit(["first", "second"], only_head=True)

    assert model.class_names == ["blue", "green", "red"]
    assert len(album.rows()) == 12 + 9 + 1
    assert "under two labels: 1" in caplog.text
    assert "wrong.png (blue)" in caplog.text
