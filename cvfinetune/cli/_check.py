"""Find unreadable files, duplicates across splits or classes, and tiny or empty classes."""

import sys

from cvfinetune.cli._shared import Parser, show
from cvfinetune.errors import UserError


def main(argv: list[str]) -> None:
    parser = Parser("check", __doc__)
    parser.add_argument(
        "photos",
        nargs="+",
        help="a folder with train/ and val/; class folders or CSVs, one for each split and "
        "training first; or a data.yml and the name of a data set in it",
    )
    parser.add_columns()
    args = parser.read(argv)
    from cvfinetune.data import DataConfig, check_photos, read_photos

    sources = args.photos
    if sources[0].lower().endswith((".yml", ".yaml")):
        if len(sources) not in (2, 3):
            parser.error(f"name one data set after {sources[0]}")
        sources = [DataConfig.read(sources[0]).dataset(*sources[1:])]
    columns = {"path_column": args.path_column, "label_column": args.label_column}
    read = [read_photos(source, **columns) for source in sources]
    if not any(annotations.uuids for annotations in read):
        raise UserError(f"There are no photos in {' '.join(args.photos)}.")
    for annotations in read:
        for role, name in annotations.split_names.items():
            labels = list(map(annotations.label, annotations.uuids_in(role)))
            show(f"{name}: {len(labels):,} photos in {len(set(labels)):,} classes")
    findings = check_photos(read)
    for finding in findings:
        show("\n  ".join([f"\n{finding.title}: {len(finding.cases):,}", *finding.cases]))
    if not findings:
        show("No problems found.")
    if any(finding.serious for finding in findings):
        sys.exit(1)
