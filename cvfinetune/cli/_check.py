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
    from cvfinetune.data import DataConfig
    from cvfinetune.data._check import check_photos
    from cvfinetune.data._photos import read_splits

    sources = args.photos
    if sources[0].lower().endswith((".yml", ".yaml")):
        if len(sources) not in (2, 3):
            parser.error(f"name one data set after {sources[0]}")
        sources = [DataConfig.read(sources[0]).dataset(*sources[1:])]
    splits = [s for path in sources for s in read_splits(path, args.path_column, args.label_column)]
    if not any(split.photos for split in splits):
        raise UserError(f"There are no photos in {' '.join(args.photos)}.")
    for split in splits:
        show(f"{split.name}: {len(split.photos):,} photos in {len(split.class_names):,} classes")
    findings = check_photos(splits)
    for finding in findings:
        show("\n  ".join([f"\n{finding.title}: {len(finding.cases):,}", *finding.cases]))
    if not findings:
        show("No problems found.")
    if any(finding.serious for finding in findings):
        sys.exit(1)
