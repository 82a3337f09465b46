"""The planner, on a machine whose clock only the model's work moves."""

import pytest
import tiny
from PIL import Image

from cvfinetune.auto._budget import Budget
from cvfinetune.auto._collection import Collection
from cvfinetune.errors import UserError
from cvfinetune.options import FitOptions

PIXEL = 5e-5  # seconds


class Machine:
    def __init__(self, stalled=()):
        self.now, self.passes, self.stalled = 0.0, 0, stalled

    def __deepcopy__(self, memo):
        return self

    def work(self, seconds):
        self.passes += 1
        self.now += seconds * (4 if self.passes in self.stalled else 1)


class Timed(tiny.Net):
    def forward(self, x, layer_name=None, *, start=None):
        self.machine.work(len(x) * self.preprocessing.size**2 * PIXEL)
        return super().forward(x, layer_name, start=start)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("budget")
    for n in range(300):
        (root / str(n % 3)).mkdir(exist_ok=True)
        Image.new("RGB", (8, 8), (n % 256, n // 256, 0)).save(root / str(n % 3) / f"{n}.png")
    return Collection(FitOptions(photos=root))


@pytest.fixture
def plan(photos):
    def plan(minutes, keep_size=False, only_head=False, **machine):
        model = Timed(3)
        model.machine = plan.machine = Machine(**machine)
        budget = Budget(model, photos, 255, only_head, clock=lambda: model.machine.now)
        return budget.plan(minutes, 0.0, keep_size)

    return plan


@pytest.mark.parametrize(
    ("minutes", "size", "epochs"),
    [(0.1, 8, []), (0.2, 8, [7]), (0.5, 16, [3]), (1.2, 16, [14]), (2.5, 24, [13]), (5, 24, [30])],
)
def test_time_goes_to_a_trial_then_to_pixels_then_to_epochs(plan, minutes, size, epochs):
    chosen, seconds = plan(minutes)
    assert (chosen.input_size, [trial.epochs for trial in chosen.trials]) == (size, epochs)
    assert 0.85 * bool(epochs) < seconds / (60 * minutes) <= 1


def test_a_given_size_stays_and_a_head_alone_takes_what_its_features_take(plan):
    chosen, seconds, spent = *plan(50, keep_size=True, only_head=True), plan.machine.now
    assert (chosen.input_size, chosen.trials) == (16, [])
    assert seconds - spent == pytest.approx(300 * 16**2 * PIXEL)


def test_a_stall_while_it_times_changes_no_plan(plan):
    assert plan(2.5, stalled=range(3, 9))[0] == plan(2.5)[0]


def test_too_little_time_is_refused_with_what_it_would_take(plan):
    with pytest.raises(UserError, match=r"budget is too small.*about 0\.096"):
        plan(0.05)
