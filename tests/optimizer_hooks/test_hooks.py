"""The hooks and schedulers on a plain Chainer trainer, judged by how far weights move."""

import itertools

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from chainer import optimizers
from chainer.training import make_extension
from chainer.training.extensions import ExponentialShift

from cvfinetune import optimizer_hooks as hooks
from cvfinetune import schedules
from cvfinetune.errors import UserError
from cvfinetune.training import extensions

STEPS = 8
# What torch.optim.AdamW 2.14 gives in test_adamw_matches_pytorch.
# fmt: off
PYTORCH = (
    -0.0387696, 0.4385729, 0.0769596, 0.3121493, -0.6239814, -0.352472, -0.6823853, -0.349208,
    -0.8025885, -1.714974, 0.1670083, -0.4119116, -1.619737, 0.4727064, -0.9173539, 0.0622263,
    0.8284342, 0.0263058, 1.0325953, -1.3276138, 0.2972134, -0.5792912, -0.7653651, -0.476789,
    -0.22446, -0.0309272
)
# fmt: on


class Pair(chainer.Chain):
    """Every parameter is 1, and has the gradient `slope`."""

    def __init__(self, slope=1.0):
        super().__init__()
        self.slope = slope
        with self.init_scope(), chainer.using_config("dtype", np.float64):
            self.body = L.Linear(1, 1, initialW=1, initial_bias=1)
            self.top = L.Linear(1, 1, initialW=1, initial_bias=1)

    def forward(self, x):
        return sum(F.sum(param * self.slope) for param in self.params())


def trainer_of(optimizer, tmp_path, stop=(STEPS, "iteration")):
    iterator = chainer.iterators.SerialIterator(np.zeros((8, 1)), 2)
    updater = chainer.training.StandardUpdater(iterator, optimizer)
    return chainer.training.Trainer(updater, stop, out=tmp_path)


def moves(optimizer, tmp_path, *extra, stop=(STEPS, "iteration")):
    """How far each parameter falls at each step, by path."""
    trainer, link = trainer_of(optimizer, tmp_path, stop), optimizer.target
    seen = [{path: param.item() for path, param in link.namedparams()}]
    trainer.extend(lambda _: seen.append({p: v.item() for p, v in link.namedparams()}), "watch")
    for extension in extra:
        trainer.extend(extension)
    trainer.run(show_loop_exception_msg=False)
    return {path: -np.diff([values[path] for values in seen]) for path in seen[0]}


def with_hooks(optimizer, *added, slope=1.0):
    optimizer.setup(Pair(slope))
    for hook in added:
        optimizer.add_hook(hook)
    return optimizer


def sgd_with_momentum(rates):
    return list(itertools.accumulate(rates, lambda velocity, rate: 0.9 * velocity + rate))


# Each optimizer, and its steps for given rates and a gradient of 1.
OPTIMIZERS = {
    "sgd": (optimizers.SGD, lambda rates: rates),
    "momentum": (optimizers.MomentumSGD, sgd_with_momentum),
    "nesterov": (optimizers.NesterovAG, lambda r: 0.81 * np.array(sgd_with_momentum(r)) + 1.9 * r),
    "rmsprop": (optimizers.RMSprop, lambda r: r / np.sqrt(1 - 0.99 ** np.arange(1, STEPS + 1))),
    "adam": (optimizers.Adam, lambda rates: rates),
    "adamw": (optimizers.AdamW, lambda rates: rates),
    "amsgrad": (optimizers.AMSGrad, lambda rates: rates),
}
SCHEDULES = {
    "tri_stage": schedules.TriStage(0.01, STEPS, (0.25, 0.25, 0.5)),
    "annealing": schedules.Annealing(0.01, 2, STEPS, "cosine", min_lr=0.001),
    "one_cycle": schedules.OneCycle(STEPS, 0.01),
    "step": schedules.Step(0.01, 0.5, 3),
    "constant": schedules.Constant(0.02),
    "cosine_restarts": schedules.CosineRestarts(0.01, 3, 2, 0.001),
    "sin": schedules.Sin(0.001, 0.01, 5),
    "stock": lambda t: 0.01 * 0.5**t,
}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("schedule_name", SCHEDULES)
@pytest.mark.parametrize("optimizer_name", OPTIMIZERS)
def test_weights_move_ten_to_one(optimizer_name, schedule_name, order, tmp_path):
    (cls, steps_for), schedule = OPTIMIZERS[optimizer_name], SCHEDULES[schedule_name]
    added = [hooks.FinetuneLR(["body"], 0.1), hooks.GroupedWeightDecay(0.5)][::order]
    optimizer = with_hooks(cls(), *added)
    if schedule_name == "stock":
        attr = "alpha" if isinstance(optimizer, optimizers.Adam) else "lr"
        shift = ExponentialShift(attr, 0.5, init=0.01)
    else:
        shift = extensions.Scheduler({"lr": schedule})

    moved = moves(optimizer, tmp_path, shift)

    expected = np.array(steps_for(np.array([schedule(t) for t in range(STEPS)])))
    assert moved["/top/b"] == pytest.approx(expected, rel=1e-5)
    assert moved["/body/b"] == pytest.approx(expected / 10, rel=1e-5)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("cls", [optimizers.SGD, optimizers.AdamW])
def test_decay_follows_the_rate_and_spares_biases(cls, order, tmp_path):
    added = [hooks.FinetuneLR("body"), hooks.GroupedWeightDecay(0.05)][::order]
    schedule = schedules.Step(1e-3, 0.5, 2)

    moved = moves(
        with_hooks(cls(), *added, slope=0), tmp_path, extensions.Scheduler({"lr": schedule})
    )

    assert moved["/top/W"][0] == pytest.approx(5e-5)
    for path, factor in (("/top/W", 1), ("/body/W", 0.1)):
        left = np.prod([1 - schedule(t) * factor * 0.05 for t in range(STEPS)])
        assert moved[path].sum() == pytest.approx(1 - left)
    assert not moved["/top/b"].any()


def test_decay_all(tmp_path):
    optimizer = with_hooks(
        optimizers.SGD(1), hooks.GroupedWeightDecay(0.1, decay_all=True), slope=0
    )
    assert moves(optimizer, tmp_path)["/top/b"][0] == pytest.approx(0.1)


def test_gradients_may_be_read_only():
    added = hooks.GroupedWeightDecay(0.25), hooks.GradientClipping(0.5)
    optimizer = with_hooks(optimizers.SGD(1), *added)
    optimizer.update(lambda: F.sum(optimizer.target.top.W))
    assert optimizer.target.top.W.item() == 0.25


def test_two_decays_are_refused(tmp_path):
    optimizer = with_hooks(optimizers.AdamW(weight_decay_rate=0.1), hooks.GroupedWeightDecay(0.1))
    with pytest.raises(UserError, match="weight_decay_rate"):
        moves(optimizer, tmp_path)


@pytest.mark.parametrize(
    "clipping", [hooks.GradientClipping, chainer.optimizer_hooks.GradientClipping]
)
@pytest.mark.parametrize("order", [1, -1])
def test_clipping_comes_before_decay(clipping, order, tmp_path):
    optimizer = with_hooks(
        optimizers.SGD(1), *[clipping(1), hooks.GroupedWeightDecay(0.25)][::order]
    )
    moved = moves(optimizer, tmp_path)
    assert (moved["/top/b"][0], moved["/top/W"][0]) == pytest.approx((0.5, 0.75))


def test_hooks_see_through_chainers_loss_scale(tmp_path):
    optimizer = with_hooks(
        optimizers.SGD(1), hooks.GroupedWeightDecay(0.25), hooks.GradientClipping(1)
    )
    optimizer.loss_scaling(scale=128)
    assert moves(optimizer, tmp_path)["/top/W"][0] == pytest.approx(0.75)


def test_frozen_parameters_have_no_decay_and_no_share_in_the_norm(tmp_path):
    added = hooks.GroupedWeightDecay(0.5), hooks.GradientClipping(1)
    optimizer = with_hooks(optimizers.MomentumSGD(1), *added)
    moved = moves(optimizer, tmp_path, extensions.Freeze(unfreeze={"body": 1}))
    assert moved["/top/b"][0] == pytest.approx(2**-0.5)
    assert not moved["/body/W"][:4].any()
    assert moved["/body/b"][4] == pytest.approx(0.5)


def test_a_mapping_a_default_and_the_first_match(tmp_path):
    hook = hooks.FinetuneLR({"body/W": 0.5, "body": 0.1}, default=2)
    moved = moves(with_hooks(optimizers.SGD(1), hook), tmp_path)
    assert [moved[path][0] for path in ("/body/W", "/body/b", "/top/W")] == pytest.approx(
        [0.5, 0.1, 2]
    )


def test_a_keyword_that_matches_nothing_shows_real_paths(tmp_path):
    with pytest.raises(UserError, match=r"'Body'.*body/W"):
        moves(with_hooks(optimizers.SGD(), hooks.FinetuneLR(["Body"])), tmp_path)


def test_four_groups():
    optimizer = with_hooks(
        optimizers.SGD(1), hooks.FinetuneLR("body"), hooks.GroupedWeightDecay(0.5)
    )
    groups = {(*g.params, g.rate, g.decay) for g in hooks.parameter_groups(optimizer)}
    assert groups == {
        ("/body/W", 0.1, 0.5),
        ("/body/b", 0.1, 0),
        ("/top/W", 1, 0.5),
        ("/top/b", 1, 0),
    }


@pytest.mark.parametrize(
    ("shift", "schedule"),
    [
        (extensions.TriStageShift, schedules.TriStage(0.5, 12)),
        (extensions.AnnealingShift, schedules.Annealing(0.5, 0, 12, "cosine")),
    ],
)
def test_shifts_take_peak_and_total_from_the_trainer(shift, schedule, tmp_path):
    moved = moves(with_hooks(optimizers.SGD(0.5)), tmp_path, shift("lr"), stop=(3, "epoch"))
    assert moved["/top/W"] == pytest.approx([schedule(t) for t in range(12)])


def test_each_group_follows_its_own_schedule_times_its_factor(tmp_path):
    own = {
        "start_lr": 0.2,
        "warmup_iter": 2,
        "total_iters": 6,
        "decay_style": "linear",
        "min_lr": 0.01,
    }
    shift = extensions.GroupedAnnealingShift(
        [{"key_word": "body", "annealing_lr_params": own}], default={"start_lr": 1}
    )
    moved = moves(with_hooks(optimizers.SGD(), hooks.FinetuneLR("body/W")), tmp_path, shift)

    body = np.array([schedules.Annealing(**own)(t) for t in range(STEPS)])
    assert moved["/body/b"] == pytest.approx(body)
    assert moved["/body/W"] == pytest.approx(body / 10)
    assert moved["/top/W"] == pytest.approx([(1 + np.cos(np.pi * t / 8)) / 2 for t in range(8)])


def test_any_hyperparameter_and_the_history(tmp_path):
    scheduler = extensions.Scheduler({"lr": lambda t: 1, "momentum": lambda t: 0.5 * (t == 1)})
    moved = moves(with_hooks(optimizers.MomentumSGD()), tmp_path, scheduler, stop=(3, "iteration"))
    assert moved["/top/W"] == pytest.approx([1, 1.5, 1])
    assert scheduler.history == {"lr": [1, 1, 1], "momentum": [0, 0.5, 0]}


@pytest.mark.parametrize(
    ("others", "message"),
    [
        (lambda: [ExponentialShift("alpha", 0.5)], "both set"),
        (lambda: [extensions.TriStageShift("alpha")], "both set"),
        (lambda: [extensions.Scheduler({"beta": schedules.Constant(1)})], "no hyperparameter"),
    ],
)
def test_refused_before_training(others, message, tmp_path):
    optimizer = with_hooks(optimizers.Adam())
    with pytest.raises(UserError, match=message):
        moves(optimizer, tmp_path, extensions.Scheduler({"lr": schedules.Constant(1)}), *others())
    assert optimizer.t == 0


@pytest.mark.parametrize("priority", [50, 100, 300])
@pytest.mark.parametrize(("attribute", "warnings"), [("lr", 1), ("momentum", 0)])
def test_any_other_writer_is_noticed(tmp_path, caplog, priority, attribute, warnings):
    optimizer = with_hooks(optimizers.MomentumSGD())
    own = make_extension(priority=priority)(lambda trainer: setattr(optimizer, attribute, 0.5))
    moves(optimizer, tmp_path, extensions.Scheduler({"lr": schedules.Constant(1)}), own)
    assert caplog.text.count("other code both set lr") == warnings


def test_the_table_of_groups_shows_peak_rates(jobs, capsys):
    flags = "-lr 0.1 --schedule one_cycle --finetune_keywords conv2=0.5 --freeze bn1 --decay 0"
    jobs.train(flags, "-e 4 --unfreeze conv1=3")
    header, *lines = capsys.readouterr().out.splitlines()[:5]
    peaks = {line.split("  ")[0]: float(line.split()[-2]) for line in lines}
    assert "peak rate" in header
    # It joins two thirds of the way down the cycle's quarter wave.
    assert peaks.pop("default (after epoch 3)") == pytest.approx(0.1 * np.cos(np.pi / 3), rel=1e-3)
    assert peaks == pytest.approx({"default": 0.1, "conv2": 0.05, "frozen": 0}, rel=1e-3)


def test_a_short_runs_average_follows_the_weights(tmp_path):
    optimizer = with_hooks(optimizers.SGD(1), ema := hooks.EMA(0.999))
    moves(optimizer, tmp_path, stop=(20, "iteration"))
    with ema.applied(optimizer.target):
        assert -19 < optimizer.target.top.W.item() < -15
    assert optimizer.target.top.W.item() == -19


def test_adamw_matches_pytorch(tmp_path):
    rng = np.random.RandomState(0)
    x, labels = rng.randn(16, 3).astype("f"), rng.randint(0, 2, 16)
    first = L.Linear(3, 4, initialW=rng.randn(4, 3), initial_bias=rng.randn(4))
    second = L.Linear(4, 2, initialW=rng.randn(2, 4), initial_bias=rng.randn(2))
    optimizer = optimizers.AdamW().setup(L.Classifier(chainer.Sequential(first, F.tanh, second)))
    optimizer.add_hook(hooks.GroupedWeightDecay(0.05))
    optimizer.add_hook(hooks.FinetuneLR(["predictor/0"], 0.1))
    iterator = chainer.iterators.SerialIterator(chainer.datasets.TupleDataset(x, labels), 16)
    updater = chainer.training.StandardUpdater(iterator, optimizer)
    trainer = chainer.training.Trainer(updater, (20, "iteration"), tmp_path)
    trainer.extend(extensions.AnnealingShift("lr", 0.01, warmup_iter=4))

    trainer.run()

    ours = [param.array.ravel() for param in (first.W, first.b, second.W, second.b)]
    assert np.concatenate(ours) == pytest.approx(PYTORCH, abs=1e-5)
