"""Real MPI jobs on the CPU."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

pytest.importorskip("mpi4py")
EXAMPLE = Path(__file__).parents[2] / "examples" / "example.py"
FEATURES = (
    "-e 8 -b 2 --update_size 4 -opt adamw --finetune_keywords backbone --schedule one_cycle "
    "--unfreeze conv1=2 --grad_clip 1 --ema --mixup --early_stopping 20 --save_minutes 0.0005"
)


def on_ranks(n, command):
    return ["mpiexec", "-n", str(n), *command]


def succeeds(jobs, command):
    result = jobs.call(command)
    assert result.returncode == 0, result.stderr
    return result


def ranks_of(process):
    found, parents = [], [process.pid]
    while parents:
        pid = parents.pop()
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        parents += children
        found += [] if children else [int(pid)]
    return sorted(found)


# With 4 ranks, two have no image for an epoch's last step.
@pytest.mark.parametrize(("ranks", "batch"), [(2, 4), (4, 2)])
def test_ranks_match_one_process_with_the_whole_batch(jobs, ranks, batch):
    flags = "-mt tiny.Plain -lr 0.1 --grad_clip 0.5 --unfreeze conv1=1"
    alone = jobs.train(flags, "-b 8")
    result = succeeds(jobs, on_ranks(ranks, jobs.command(flags, f"-b {batch}", script=EXAMPLE)))

    run = jobs.at(".out")
    for key, array in alone.weights().items():
        assert run.weights()[key] == pytest.approx(array, abs=1e-5)
    for row, expected in zip(run.rows, alone.rows, strict=True):
        assert row == pytest.approx(expected, abs=1e-5)
    assert (result.stdout.count("val/main/loss"), result.stderr.count("Back end")) == (1, 1)
    assert not (jobs.folder / ".out-2").exists()


def test_three_ranks_resume_exactly_and_validate_as_one(jobs):
    succeeds(jobs, on_ranks(3, jobs.command(FEATURES, "-o unbroken")))
    unbroken, run = jobs.at("unbroken"), jobs.at("run")
    command = on_ranks(3, jobs.command(FEATURES, "-o run --resume auto"))

    for number in (signal.SIGTERM, signal.SIGKILL):
        rows = len(run.log) if (run.path / "log").exists() else 0
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )
        while process.poll() is None and not ((run.path / "log").exists() and len(run.log) > rows):
            time.sleep(0.001)
        os.kill(ranks_of(process)[1], number)
        errors = process.communicate(timeout=120)[1]
        assert process.returncode != 0
        if number == signal.SIGTERM:
            assert process.returncode == 75
            assert errors.count("mpiexec -n 3") == 1
            with pytest.warns(UserWarning, match="number of ranks was 3, and is now 1"):
                fewer = jobs.train(FEATURES, "--resume run")
            assert fewer.log[-1]["epoch"] == 8
            assert 0 < fewer.log[-1]["lr"] < fewer.log[-2]["lr"]

    succeeds(jobs, command)
    assert run.same_weights(unbroken)
    assert (run.rows, run.files) == (unbroken.rows, unbroken.files)
    alone = jobs.train("--only_eval -b 2 --load run/clf_final.npz")
    assert alone.yaml("evaluation.yml") == pytest.approx(run.yaml("evaluation.yml"), abs=1e-12)


def test_a_damaged_image_on_one_rank_ends_the_job(jobs):
    shutil.copytree(jobs.data_yml.parent, "data")
    jobs.data_yml = Path("data/data.yml")
    image = Path("data/val/green/2.png")  # in the second batch, and so the second rank's
    data = image.read_bytes()
    image.write_bytes(data[:60] + bytes(200) + data[260:])  # only decoding can tell

    result = jobs.call(on_ranks(2, jobs.command("-j 1")), timeout=120)

    assert result.returncode != 0
    assert "green/2.png" in result.stderr
    assert "Traceback" not in result.stderr


def test_ranks_with_different_options_are_refused(jobs):
    result = jobs.call([*on_ranks(1, jobs.command()), ":", "-n", "1", *jobs.command("-lr 0.5")])
    assert result.returncode != 0
    assert result.stderr.count("same --learning_rate") == 1


def test_the_reference_script_distributes(jobs, shared):
    succeeds(jobs, on_ranks(2, jobs.command(script=shared / "reference/scripts/example.py")))
    assert jobs.at(".out").log[0]["iteration"] == 3
