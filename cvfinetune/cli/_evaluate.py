"""Score a model on labelled photos, and write a report."""

from pathlib import Path

from cvfinetune.cli._shared import Parser, load, show


def main(argv: list[str]) -> None:
    parser = Parser("evaluate", __doc__)
    parser.add_model()
    parser.add_argument(
        "photos",
        nargs="?",
        help="class folders, or a CSV of path and label (default: the run's validation photos)",
    )
    parser.add_argument(
        "--output", "-o", default="scores", help="the folder for report.html (default: scores)"
    )
    parser.add_columns()
    parser.add_argument("--skip_bad_images", action="store_true", help="leave out unreadable ones")
    args = parser.read(argv)
    from cvfinetune.report import write_report, write_scores

    evaluation = load(args).evaluate(
        args.photos,
        path_column=args.path_column,
        label_column=args.label_column,
        skip_bad=args.skip_bad_images,
    )
    show(str(evaluation))
    folder = Path(args.output).expanduser()
    write_scores(evaluation, folder)
    write_report(evaluation, folder / "report.html")
    show(f"\nThe report is {folder / 'report.html'}")
