"""Write a model as ONNX, checked against onnxruntime."""

from cvfinetune.cli._shared import Parser, load, show


def main(argv: list[str]) -> None:
    parser = Parser("export", __doc__)
    parser.add_model(gpu=False)
    parser.add_argument("file", help="such as model.onnx")
    args = parser.read(argv)
    deviation = load(args).export(args.file)
    show(f"Wrote {args.file}. onnxruntime agrees to {deviation:.1e} of the largest logit.")
