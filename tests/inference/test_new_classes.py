"""fit --from, on a run that the tests share."""

from pathlib import Path

import pytest

import cvfinetune
from cvfinetune.errors import UserError
from cvfinetune.models import Classifier


def test_a_run_is_added_to_twice_and_then_knows_what_was_unknown(fitted):
    def dark(tint):
        return fitted.blotches(tint).point(lambda value: value // 4)

    for n in range(12):
        fitted.save(dark(None), f"night/black/{n}.png")
    fresh = [dark(None) for _ in range(10)]
    before = cvfinetune.load("run").predict(fresh, reject_unknown=True)
    cvfinetune.fit("night", "second", from_run="run")
    model = cvfinetune.fit(fitted.colours("more", red=6), "third", from_run="second")

    assert model.class_names == ["blue", "green", "red", "black"]
    after = model.predict(fresh, reject_unknown=True)
    assert sum(each.unknown for each in before) > 7 > 3 > sum(each.unknown for each in after)
    assert {each.label for each in after} == {"black"}
    assert model.evaluate("card").accuracy >= 8 / 9


def test_weights_without_examples_need_the_old_photos(fitted):
    Classifier(cvfinetune.load("run").model).save("old.npz")
    with pytest.raises(UserError, match="blue, green"):
        cvfinetune.fit(fitted.colours("more", red=6, pink=6), "second", from_run="old.npz")
    assert not Path("second").exists()


def test_weights_of_a_run_point_to_from(fitted, caplog):
    with pytest.raises(UserError, match="does not exist"):
        fitted.fit("nowhere", "second", weights="run")
    assert "--from" in caplog.text or "from_run" in caplog.text
