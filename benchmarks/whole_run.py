"""ResNet-18 for 5 epochs from process start: `cvfinetune train` beside a tuned PyTorch script."""

import argparse
import sys
import tempfile
from pathlib import Path

import yaml
from _peers import add_peer_option, processor, timed, tuned_script

from cvfinetune import kernels
from cvfinetune.data import DataConfig, read_annotations

FLAGS = (
    "-mt cvmodelz.ResNet18 -e 5 -b 16 --input_size 288 -opt adamw -lr 1e-2 --decay 0.01 "
    "--finetune_keywords backbone --freeze model/conv1 model/bn1 res2 res3 "
    "--schedule one_cycle --cycle_shape cosine --label_smoothing 0.1 "
    "--augmentations random_crop random_flip --eval_every 5 --seed 0"
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a data.yml")
    parser.add_argument("dataset")
    add_peer_option(parser)
    args = parser.parse_args()
    threads = kernels.available_threads()
    data = read_annotations(DataConfig.read(args.data).dataset(args.dataset))
    samples = {
        split: [(str(data.image_path(uuid)), int(data.label(uuid))) for uuid in uuids]
        for split, uuids in (("train", data.train_uuids), ("test", data.test_uuids))
    }

    print(f"{processor()}, {threads} threads", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        train = [sys.executable, "-m", "cvfinetune", "train", args.data, args.dataset, "GLOBAL"]
        ours, _ = timed([*train, *FLAGS.split(), "-o", folder], threads)
        accuracy = yaml.safe_load(Path(folder, "evaluation.yml").read_text())["val/main/accuracy"]
        print(f"cvfinetune  {accuracy:.1%} in {ours:.0f} s", flush=True)
    theirs = tuned_script(args.peer_python, samples, threads)
    print(f"{theirs / ours:.2f} times as fast")


if __name__ == "__main__":
    main()
