"""predict --reject_unknown and --sort_into, and the way from there back to fit."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cvfinetune
from cvfinetune.cli import main
from cvfinetune.errors import UserError
from cvfinetune.features import Known, held_out_scores
from cvfinetune.models import Classifier

ODD = Image.new("RGB", (32, 32), (255, 0, 255))


def cli(command):
    main(command.split())


def contents(folder):
    return {p: p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


def places(folder="sorted"):
    return {path.read_bytes(): path.parent.name for path in Path(folder).rglob("*.png")}


@pytest.mark.parametrize("n_classes", [2, 20])
def test_the_threshold_loses_the_share_that_was_asked_for(n_classes):
    rng, rows, every = np.random.default_rng(0), np.arange(600) % n_classes, np.ones(600, bool)
    centres = rng.standard_normal((2 * n_classes, 64), np.float32)
    learnt, fresh, others = (
        centres[each] + rng.standard_normal((600, 64), np.float32)
        for each in (rows, rows, rows + n_classes)
    )
    how = {"weights": 1.0, "are_classes": True}
    scores = held_out_scores(learnt, rows, np.arange(600), every, every, **how)
    known = Known.of(learnt, rows, **how).with_scores(scores)
    for share in (0.05, 0.3):
        lost = np.mean(known.likeness(fresh) < known.threshold(share))
        assert lost == pytest.approx(share, abs=0.02 + share / 6)
    assert np.mean(known.likeness(others) < known.threshold(0.05)) > 0.9


def test_the_weights_alone_tell_unknown_photos(fitted):
    shutil.rmtree("photos")
    model = cvfinetune.load(shutil.move("run/clf_final.npz", "alone.npz"))
    fresh = [fitted.blotches(n % 3) for n in range(300)]
    # In eight features many photos count as near-copies, which makes the threshold cautious.
    for share, low, high in (True, 0.005, 0.07), (0.4, 0.1, 0.45):
        *known, odd = model.predict([*fresh, ODD], reject_unknown=share)
        assert low < np.mean([each.status == "unknown" for each in known]) < high
        assert odd.status == "unknown"
    plain = model.predict([*fresh, ODD])
    assert {each.status for each in plain} == {"sure"}
    assert [each.label for each in plain[:-1]] == [each.label for each in known]


def test_what_is_stored_does_not_grow_with_the_photos(fitted):
    model = fitted.fit(fitted.colours("many", red=90, green=40), "big", only_head=True)
    assert np.bincount(model.known.rows).max() <= 32
    assert model.known.counts.sum() > 100


def test_the_advice_for_older_weights_works(fitted):
    Classifier(cvfinetune.load("run").model).save("old.npz")
    with pytest.raises(UserError, match="cannot tell unknown") as raised:
        cli("predict old.npz card --reject_unknown --csv out.csv --sort_into sorted")
    assert not {"out.csv", "sorted"} & {path.name for path in Path().iterdir()}
    cli(str(raised.value).rpartition("cvfinetune ")[2].replace("PHOTOS", "photos"))
    assert cvfinetune.load("NEW_RUN").predict(ODD, reject_unknown=True)[0].unknown


@pytest.mark.parametrize("flags", ["--reject_unknown 1", "--reject_unknown card", "--link"])
def test_senseless_flags_are_refused(fitted, flags):
    with pytest.raises(SystemExit, match="2"):
        cli(f"predict run card {flags}")


@pytest.mark.parametrize("link", ["", "--link"])
def test_sort_correct_sort_again_and_fit(fitted, link, capsys):
    ODD.save("card/odd.png")
    before = contents("card")
    command = f"predict run card --reject_unknown 0.01 --csv out.csv --sort_into sorted {link}"
    cli(command)

    rows = fitted.rows("out.csv")
    said = {r["path"]: r["label"] if r["status"] == "sure" else f"_{r['status']}" for r in rows}
    assert said["card/odd.png"] == "_unknown"
    assert places() == {Path(path).read_bytes(): place for path, place in said.items()}
    assert len(places()) == 10  # though each name is there three times
    assert {path.is_symlink() for path in Path("sorted").rglob("*.png")} == {bool(link)}
    assert re.search(r"Sorted 10 photos.*\d  red\n +\d  _unknown\n$", capsys.readouterr().out, re.S)
    page = Path("sorted/gallery.html").read_text().partition("Unlike any class</h2>")[0]
    shares = list(map(int, re.findall(r"<figcaption>\w+ (\d+)%", page)))
    assert len(shares) > 5
    assert shares == sorted(shares)

    moved, dropped, *_ = sorted(Path("sorted/red").iterdir())
    Path("sorted/rose").mkdir()
    moved.rename("sorted/rose/renamed.png")
    dropped.unlink()
    corrected = places()
    added = Path(fitted.save(fitted.blotches(1), "card/later/0.png")).read_bytes()
    cli(command)
    assert places() == corrected | {added: "green"}
    assert "Moved by you" in Path("sorted/gallery.html").read_text()
    assert before.items() <= contents("card").items()

    model = fitted.fit(["photos", "sorted"], "second", only_head=True)
    assert model.class_names == ["blue", "green", "red", "rose"]
    n_sorted = sum(place[0] != "_" for place in places().values())
    assert len(fitted.rows("second/split.csv")) == 90 + n_sorted


def test_unsure_photos_are_set_apart(fitted):
    model = cvfinetune.load("run")
    middle = sorted(each.probability for each in model.predict("card"))[4] - 1e-9
    cli(f"predict run card --min_confidence {middle} --sort_into sorted")
    assert list(places().values()).count("_unsure") == 4


@pytest.mark.parametrize(
    "names", [["../../out", "/tmp", ".."], ["_unsure", "a/b", "a_b"], ["Cat", "cat", "<b>con"]]
)
def test_any_class_name_stays_inside_and_comes_back(fitted, names):
    (model := cvfinetune.load("run").model).class_names = names
    Classifier(model).save("odd.npz")
    before = set(Path("..").rglob("*"))
    cli("predict odd.npz card --sort_into sorted")
    assert all("sorted" in path.parts for path in set(Path("..").rglob("*")) - before)
    assert len({place.casefold() for place in places().values()}) == 3
    assert "<b>con" not in Path("sorted/gallery.html").read_text()
    assert cvfinetune.data.read_photos("sorted").class_names == sorted(names)


def test_nothing_of_a_persons_is_replaced(fitted):
    Path("mine").mkdir()
    Path("mine/gallery.html").write_text("my own")
    Path("linked").mkdir()
    Path("linked/red").symlink_to(Path("photos/red").absolute())
    before = contents(".")
    for folder, why in ("mine", "--overwrite"), ("linked", "elsewhere"), ("card", "another"):
        with pytest.raises(UserError, match=why):
            cli(f"predict run card --sort_into {folder}")
    assert contents(".") == before


def test_other_tasks(fitted):
    shutil.copytree("photos/red", "photos/warm")
    model = fitted.fit("photos", "tags", task="multi_label", only_head=True)
    cli("predict tags card/red --top 1 --sort_into sorted")
    assert {path.parent.name for path in Path("sorted").rglob("*.png")} >= {"red", "warm"}
    assert model.predict(ODD, reject_unknown=True)[0].unknown

    rows = [f"{p},{len(p.parent.name)}.5\n" for p in Path("photos").glob("[rgb]*/*")]
    Path("sizes.csv").write_text("path,size\n" + "".join(rows))
    model = fitted.fit("sizes.csv", "sizes", task="regression", only_head=True)
    assert repr(model).endswith(" px, 1 target>")
    assert model.predict(ODD, reject_unknown=True)[0].unknown
    assert model.explain(ODD).label == "size"
    assert "size " in model.predict(ODD)._repr_html_()
    with pytest.raises(UserError, match=r"^--sort_into makes no sense for the task regression.$"):
        cli("predict sizes card --sort_into numbers")
    with pytest.raises(UserError, match="one label each"):
        cli("fit card --from sizes -o more")
