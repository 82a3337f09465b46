"""Our side of gpu_report.py."""

import json
import sys
from pathlib import Path

import chainer
import numpy as np
from _gpu_timing import CLASSES, DECAY, SIZE, images_per_second

from cvfinetune import kernels
from cvfinetune.models import Classifier, ModelFactory
from cvfinetune.models._vit import VisionTransformer
from cvfinetune.optimizer_hooks import FinetuneLR, GroupedWeightDecay
from cvfinetune.optimizers import LossScale, Update


def stepper(job, device):
    """With top-5 accuracy, weight decay, two rate groups and a rate that changes at each step."""
    if job["model"] == "ResNet-50":
        model = ModelFactory.new("cvmodelz.ResNet50", n_classes=CLASSES)
        optimizer, rate = chainer.optimizers.MomentumSGD(1e-4), "lr"
    else:
        shape = {"width": 768, "depth": 12, "heads": 12, "hidden": 3072, "patch": 16}
        model = VisionTransformer(CLASSES, **shape, grid=SIZE // 16)
        optimizer, rate = chainer.optimizers.AdamW(1e-4), "alpha"
    classifier, reporter = Classifier(model).to_device(device), chainer.Reporter()
    reporter.add_observer("main", classifier)
    optimizer.setup(classifier)
    optimizer.add_hook(GroupedWeightDecay(DECAY))
    optimizer.add_hook(FinetuneLR("backbone"))
    scale = LossScale() if job["precision"] == "mixed" else None
    update = Update(optimizer, loss_scale=scale, graph=job["contestant"] == "ours")
    random = np.random.default_rng(0)
    pixels = random.standard_normal((job["batch"], SIZE, SIZE, 3), np.float32)
    x = device.send(pixels).transpose(0, 3, 1, 2)
    labels = device.send(random.integers(CLASSES, size=job["batch"], dtype=np.int32))

    def step():
        setattr(optimizer, rate, 0.999 * getattr(optimizer, rate))
        with reporter.scope({}):
            update(classifier, x, labels)

    return step


def step_alone(job):
    device = chainer.get_device(job["gpu"])
    device.use()
    cuda, pool = device.xp.cuda, device.xp.get_default_memory_pool()
    with kernels.using_precision(job["precision"], device.xp):
        step, outside = stepper(job, device), []

        def release_memory():
            pool.free_all_blocks()
            outside.append(cuda.runtime.memGetInfo()[0] + pool.total_bytes())

        result = images_per_second(step, device.device.synchronize, release_memory, job["batch"])
        held = outside[0] - cuda.runtime.memGetInfo()[0]  # CuPy's pool, and a graph's own
        return result | {"bytes": held, "versions": kernels.describe_backend(device.xp)}


def whole_command(job):
    """What examples/example.py does, from random weights, since there is no network."""
    from cvfinetune.finetuner import Finetuner
    from cvfinetune.parser import FineTuneParser

    folder = Path(job["folder"])
    flags = f"-mt cvmodelz.ResNet50 -g {job['gpu']} --from_scratch -lr 1e-4 --overwrite"
    flags += f" -e {job['epochs']} -b {job['batch']} --precision {job['precision']}"
    arguments = [folder / "data.yml", "PHOTOS", "GLOBAL", "-o", folder / "run", *flags.split()]
    Finetuner(FineTuneParser().parse_args(list(map(str, arguments)))).run()
    rows = json.loads((folder / "run" / "log").read_text())
    return {"epoch_ends": [row["elapsed_time"] for row in rows]}


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    print(json.dumps((whole_command if job["whole"] else step_alone)(job)))
