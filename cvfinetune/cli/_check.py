"""Find unreadable files, duplicates across splits or classes, and tiny or empty classes."""

import sys

from cvfinetune.cli._shared import Parser, show
from cvfinetune.errors import UserError
from cvfinetune.options import FLAGS, Options


def main(argv: list[str]) -> None:
    parser = Parser("check", __doc__)
    parser.add_argument(
        "photos",
        nargs="+",
        help="a folder with train/ and val/; class folders or CSVs, one for each split and "
        "training first; or a data.yml and the name of a data set in it",
    )
    parser.add_reading("task", "value_range")
    args = parser.read(argv)
    from cvfinetune.data import DataConfig, check_photos, read_photos
    from cvfinetune.tasks import chosen_task

    sources = args.photos
    if sources[0].lower().endswith((".yml", ".yaml")):
        if len(sources) not in (2, 3):
            parser.error(f"name one data set after {sources[0]}")
        sources = [DataConfig.read(sources[0]).dataset(*sources[1:])]
    options = Options(model_type="none", **{k: v for k, v in vars(args).items() if k in FLAGS})
    choices = options.reading()
    choices |= {"task": chosen_task(options), "needs_table": len(sources) == 1}
    read = [read_photos(sources[0], **choices)]
    read += [read_photos(each, **choices, classes=read[0].class_names) for each in sources[1:]]
    if not any(annotations.uuids for annotations in read):
        raise UserError(f"There are no photos in {' '.join(args.photos)}.")
    for annotations in read:
        show(annotations.summary())
    findings = check_photos(read, args.value_range and tuple(args.value_range))
    for finding in findings:
        show("\n  ".join([f"\n{finding.title}: {len(finding.cases):,}", *finding.cases]))
    if not findings:
        show("No problems found.")
    if any(finding.serious for finding in findings):
        sys.exit(1)
