"""Times InceptionV3's training step on the CPU, beside timm's on PyTorch."""

import argparse

from _peers import add_peer_option, processor
from cpu_speed import Work, measure, seconds

from cvfinetune import kernels


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_peer_option(parser)
    parser.add_argument("--threads", type=int, default=kernels.available_threads())
    parser.add_argument("--rounds", type=int, default=2, help="steps timed in each of two turns")
    parser.add_argument("--batch_size", type=int, default=16)
    args = parser.parse_args()

    work = Work("InceptionV3", "train", args.batch_size, 299)
    ours, theirs = [], []
    for _ in range(2):
        ours += measure(work, ["ours"], args)["ours"]
        theirs += measure(work._replace(model="inception_v3"), ["pytorch"], args)["pytorch"]
    ratios = [b.seconds / a.seconds for a, b in zip(ours, theirs, strict=True)]
    print(f"{processor()}: {work}")
    for turns in (ours, theirs):
        peak = turns[-1].peak_bytes / 1e9
        print(f"  {turns[0].description}: {seconds(turns) * 1e3:,.0f} ms, peak {peak:.2f} GB")
    speed_up = seconds(theirs) / seconds(ours)
    print(f"  speed-up {speed_up:.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
