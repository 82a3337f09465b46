"""Write a model as ONNX, checked against onnxruntime, or as a folder for timm or transformers."""

from cvfinetune.cli._shared import Parser, load, show


def main(argv: list[str]) -> None:
    parser = Parser("export", __doc__)
    parser.add_model(gpu=False)
    parser.add_argument("file", help="such as model.onnx; for --format hub, a folder")
    parser.add_argument("--format", choices=("onnx", "hub"), default="onnx", help="default: onnx")
    parser.add_overwrite()
    args = parser.read(argv)
    deviation = load(args).export(args.file, format=args.format, overwrite=args.overwrite)
    agreement = f" onnxruntime agrees to {deviation:.1e} of the largest logit."
    show(f"Wrote {args.file}.{agreement * (args.format == 'onnx')}")
