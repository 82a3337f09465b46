import dataclasses
import math

import pytest

from cvfinetune import schedules
from cvfinetune.errors import UserError
from cvfinetune.schedules import (
    Annealing,
    Constant,
    CosineRestarts,
    OneCycle,
    Sequence,
    Shifted,
    Sin,
    Step,
    TriStage,
)

ANNEALING_STEPS = [0, 5, 10, 11, 55, 90, 100, 190]
CYCLE_STEPS = [0, 1, 12, 25, 50, 75, 99, 100, 175]
# fmt: off
TABLES = [
    (TriStage(1, 100), [0, 1, 5, 9, 10, 49, 50, 51, 75, 99, 100, 150],
     [0.01, 0.109, 0.505, 0.901, 1, 1, 1, 0.912011, 0.1, 0.0109648, 0.01, 0.01]),
    (Annealing(1, 10, 100, "linear", min_lr=0.01), ANNEALING_STEPS,
     [0.1, 0.5, 1, 0.988889, 0.5, 0.111111, 0.01, 0.01]),
    (Annealing(1, 10, 100, "cosine", min_lr=0.01), ANNEALING_STEPS,
     [0.1, 0.5, 1, 0.999698, 0.505, 0.0398522, 0.01, 0.01]),
    (Annealing(1, 10, 100, "exponential", min_lr=0.01), ANNEALING_STEPS,
     [0.1, 0.5, 1, 0.992328, 0.707107, 0.540030, 0.5, 0.5]),
    (Annealing(1, 10, 100, "constant"), [5, 55, 190], [0.5, 1, 1]),
    (Annealing(1, 10, 100, "linear", last_iter=50), [5], [0.5]),
    (Annealing(1, 10, 10, "linear"), [10, 11], [1, 0]),
    (OneCycle(100, 1), CYCLE_STEPS,
     [0.04, 0.100279, 0.697165, 1, 0.866027, 0.500005, 0.0209522, 1e-5, 1e-5]),
    (OneCycle(100, 1, shape="cosine"), CYCLE_STEPS,
     [0.04, 0.0437849, 0.489861, 1, 0.750003, 0.250008, 0.000448581, 1e-5, 1e-5]),
    (OneCycle(100, 0.85, start_val=0.95, end_val=0.95), [0, 25, 100], [0.95, 0.85, 0.95]),
    (OneCycle(10, 1, pct_start=0), [0], [1]),
    (Step(1.0, 0.9, [10, 20]), [0, 9, 10, 29, 30, 999], [1, 1, 0.9, 0.9, 0.81, 0.81]),
    (Step(1.0, 0.1, 5, floor=0.005), [4, 5, 10, 15], [1, 0.1, 0.01, 0.005]),
    (Sin(3, 1, 4), [0, 2, 4, 6], [1, 3, 1, 3]),
    (Shifted(Step(1, 0.5, 2), 3), [0, 1], [0.5, 0.25]),
    (Sequence((Constant(5), 2), (Constant(9), 0), (lambda t: t, 3)), [1, 2, 4, 50], [5, 0, 2, 3]),
    (CosineRestarts(1, 6, 2, interval=2), [0, 1, 2, 4, 6, 17, 99], [1, 1, 0.5, 0, 1, 0, 0]),
    (TriStage(1, warmup_steps=0, hold_steps=2, decay_steps=0), [0, 1, 2], [1, 1, 0.01]),
]
# fmt: on

ARGUMENTS = {
    "annealing": {"warmup_iter": 10, "decay_style": "cosine"},
    "cosine_restarts": {"period": 20, "cycles": 2},
    "sequence": {"parts": [[{"name": "one_cycle"}, 40], [{"name": "tri_stage"}, 60]]},
    "shifted": {"schedule": {"name": "one_cycle"}, "k": 5},
    "sin": {"a": 0.1, "b": 0.5, "period": 50},
    "step": {"decay": 0.5, "step_sizes": [30, 30]},
}


@pytest.mark.parametrize(("schedule", "steps", "values"), TABLES)
def test_values(schedule, steps, values):
    assert [schedule(t) for t in steps] == pytest.approx(values, rel=1e-5)


@pytest.mark.parametrize("name", list(schedules.registered()))
def test_contract(name):
    schedule = schedules.create(
        {"name": name, **ARGUMENTS.get(name, {})}, peak=0.5, total_steps=100
    )
    values = [schedule(t) for t in range(300)]

    assert all(type(value) is float and 0 <= value <= 0.5 for value in values)
    assert max(values) == pytest.approx(0.5)
    assert [schedule(t) for t in reversed(range(300))] == values[::-1]
    assert schedule(10**9) == pytest.approx(values[100], abs=1e-6)
    assert eval(repr(schedule), vars(schedules)) == schedule
    with pytest.raises(AttributeError):
        setattr(schedule, dataclasses.fields(schedule)[0].name, 1)


def test_shares_are_exact():
    assert TriStage(1, 100, (0.29, 0.21, 0.5))(28) < TriStage(1, 100, (0.29, 0.21, 0.5))(29) == 1
    assert OneCycle(100, 1, pct_start=0.07)(7) == 1
    assert TriStage(1, 10, (0.7, 0.2, 0.1))(10) == pytest.approx(0.01)
    assert TriStage(1, 100, "(0.1, 0.4, 0.5)") == TriStage(1, 100)


def test_a_sequence_takes_its_pairs_as_a_list_too():
    pairs = [(Constant(1), 2), (Constant(2), 2)]
    assert Sequence(pairs) == Sequence(*pairs)


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: TriStage(1, 100, (0.5, 0.5, 0.5)), "phase_ratio"),
        (lambda: TriStage(1, 100, "__import__('os')"), "phase_ratio"),
        (lambda: TriStage(1), "total_steps"),
        (lambda: TriStage(1, 100, warmup_steps=1, hold_steps=1, decay_steps=1), "add up"),
        (lambda: TriStage(-1, 100), "lr"),
        (lambda: Annealing(1, 10, 100, "cosin"), "'cosine'"),
        (lambda: Annealing(1, 200, 100, "linear"), "warmup_iter"),
        (lambda: Annealing(1, 1, 100, "linear", min_lr=2), "min_lr"),
        (lambda: OneCycle(0, 1), "nsteps"),
        (lambda: OneCycle(10, math.nan), "max_val"),
        (lambda: OneCycle(10, 1, pct_start=2), "pct_start"),
        (lambda: OneCycle(10, 1, div=0), "div"),
        (lambda: Step(1, 0.5, 0), "step_sizes"),
        (lambda: Step(1, 0.5, [1.5]), "step_sizes"),
        (lambda: Sin(0, 1, 0), "period"),
        (lambda: Shifted(3, 1), "function"),
        (Sequence, "at least one"),
        (lambda: Constant("0.1"), "value"),
        (lambda: schedules.create("one_cylce"), "'one_cycle'"),
        (lambda: schedules.create({"name": "constant", "valu": 1}), "valu"),
    ],
)
def test_bad_arguments_are_refused_when_it_is_made(make, named):
    with pytest.raises(UserError, match=named):
        make()
