"""List the families of backbones, each with a model to start from, its size and its licence."""

from cvfinetune.cli._shared import Parser, show


def main(argv: list[str]) -> None:
    Parser("models", __doc__).read(argv)
    from cvfinetune.models import SUGGESTIONS, ModelFactory

    rows = [("family", "start with -mt", "parameters", "licence")]
    rows += [(s.family, s.hub_id, f"{s.millions} M", s.licence) for s in sorted(SUGGESTIONS)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for family, hub_id, size, licence in rows:
        show(f"{family:{widths[0]}}  {hub_id:{widths[1]}}  {size:>{widths[2]}}  {licence}")
    show("\nParameters are those of the backbone. The licence is the one on the model's hub page.")
    show("-mt also takes the other sizes of each family, as a hub id or a folder, and these names:")
    show(", ".join(ModelFactory.get_models()))
