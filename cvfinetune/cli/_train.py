"""`cvfinetune train`: the main job, with the built-in dataset."""

from cvfinetune.parser import TrainParser


def main(argv: list[str]) -> None:
    opts = TrainParser(prog="cvfinetune train").parse_args(argv)
    from cvfinetune.finetuner import Finetuner  # late, so that --help needs no Chainer

    Finetuner(opts).run()
