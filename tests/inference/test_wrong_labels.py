"""check --labels, and the same in fit's report."""

import re
import shutil
from pathlib import Path

import pytest

from cvfinetune.cli import main
from cvfinetune.data import Role, read_photos
from cvfinetune.errors import UserError
from cvfinetune.tasks import MultiLabel, Regression

JUDGE = "--labels -mt tiny.Net --weights backbone.npz --input_size 32 --csv doubts.csv"


def check(words):
    main(f"check {words} {JUDGE}".split())


def misplace():
    Path("photos/red/0.png").rename("photos/green/was_red.png")
    Path("photos/blue/0.png").rename("photos/red/was_blue.png")


def test_wrong_labels_come_first_and_the_corrected_table_is_fitted(fitted, capsys):
    misplace()
    for n in range(4):  # copies do not vouch for each other
        shutil.copy("photos/green/was_red.png", f"photos/green/was_red{n}.png")
    check("photos")
    rows = fitted.rows("doubts.csv")
    assert list(rows[0]) == ["path", "label", "suggested", "score", "suspect"]
    assert len(rows) == 94
    assert all(f"was_{row['suggested']}" in row["path"] for row in rows[:6])
    assert {row["suspect"] for row in rows[:6]} == {"1"}
    assert sum(row["suspect"] == "1" for row in rows) < 12
    assert (scores := [float(row["score"]) for row in rows]) == sorted(scores, reverse=True)
    assert "was_blue.png is labelled red, and looks like blue" in capsys.readouterr().out

    text = re.sub(r"(was_\w+\.png),\w+,(\w+)", r"\1,\2,\2", Path("doubts.csv").read_text())
    Path("doubts.csv").write_text(text)
    with pytest.raises(UserError, match="edited since"):
        check("photos")
    fitted.fit("doubts.csv", "corrected", only_head=True)
    labels = {Path(row["path"]).name: row["label"] for row in fitted.rows("corrected/split.csv")}
    assert (labels["was_red.png"], labels["was_blue.png"]) == ("red", "blue")


def test_the_report_shows_suspects_beside_typical_photos(fitted):
    misplace()
    shutil.copy("photos/blue/1.png", "photos/green/twice.png")
    fitted.fit("photos", "again", only_head=True, input_size=32)
    page = Path("again/report.html").read_text()
    (card,) = (
        each for each in re.findall("<section>.*?</section>", page, re.S) if "was_red" in each
    )
    assert re.findall(r"typical (\w+)", card) == ["green", "red"]
    assert card.count("<img") == 5
    assert "twice.png" in page.partition('id="conflicts"')[2].partition("<h2>")[0]
    assert re.search(r"<h1>Right on \d+ of \d+ photos that it had not seen; expect \d+% to", page)
    assert {"accuracy", "recall", "doubt"} <= set(re.findall("<dt>(.*?)</dt>", page))
    labels = {Path(row["path"]).name: row["label"] for row in fitted.rows("again/split.csv")}
    assert labels["was_red.png"] == "green"


def test_splits_are_kept_and_unreadable_photos_left_out(fitted, capsys):
    Path("photos/red/torn.png").write_text("no picture")
    fitted.save(fitted.blotches(), "photos/lone/0.png")
    with pytest.raises(SystemExit, match="1"):
        check("photos card")
    table = read_photos("doubts.csv")
    assert [len(table.photos(role)) for role in (Role.TRAIN, Role.TEST)] == [91, 9]
    last = fitted.rows("doubts.csv")[-1]
    assert (last["label"], last["suggested"], last["suspect"]) == ("lone", "", "0")
    assert "cannot be judged" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("task", "header", "cells"),
    [
        (MultiLabel, "tags", ["red;warm", '"blue, deep;"', ""]),
        (Regression, "size", ["1", "20.5", "1e-9"]),
        (Regression, "width,height", ["1,-2", "20.5,1", "8,30"]),
    ],
)
def test_other_tasks_get_a_table_that_is_read_back(fitted, task, header, cells):
    misplace()
    cell = dict(zip(("red", "blue", "green"), cells, strict=True))
    rows = [f"{path},{cell[path.parent.name]}\n" for path in Path("photos").glob("*/*")]
    Path("given.csv").write_text(f"path,{header}\n" + "".join(rows))
    check(f"given.csv --task {task.name} --label_column {header.replace(',', ' --label_column ')}")
    assert any("was_blue" in row["path"] for row in fitted.rows("doubts.csv")[:2])

    def targets(table, **choices):
        photos = read_photos(table, task=task(), **choices).photos(Role.TRAIN)
        alone = header == "size"  # whose name becomes "label"
        return {p.path.resolve(): p.label[0][1] if alone else p.label for p in photos}

    assert targets("doubts.csv") == targets("given.csv", label_column=header.split(","))


def test_check_and_evaluate_find_a_tables_photos_with_images(fitted, capsys):
    Path("../far").mkdir()
    for n, path in enumerate(paths := list(Path("card").glob("*/*"))):
        path.rename(f"../far/{n}{path.parent.name}.png")
    rows = [f"{n}{path.parent.name}.png,{path.parent.name}\n" for n, path in enumerate(paths)]
    Path("table.csv").write_text("path,label\n" + "".join(rows))
    for command in "check table.csv", "evaluate run table.csv":
        with pytest.raises(UserError, match="--images FOLDER"):
            main(command.split())
        main([*command.split(), "--images", "../far"])
        assert "9 photos" in capsys.readouterr().out


def test_refusals(fitted):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "photos", "-mt", "tiny.Net"])
    with pytest.raises(UserError, match="two different labels"):
        check(fitted.colours("one", red=3))
    with pytest.raises(UserError, match="is an input"):
        main(["check", "photos", "--csv", "photos/red/0.png", "--overwrite"])
