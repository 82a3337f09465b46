"""Show where the feature cache is and how full, or clear it."""

from cvfinetune.cli._shared import Parser, show


def main(argv: list[str]) -> None:
    parser = Parser("cache", __doc__)
    parser.add_argument("--clear", action="store_true", help="remove all features")
    args = parser.read(argv)
    from cvfinetune.features import GB, FeatureCache

    cache = FeatureCache()
    if args.clear:
        cache.clear()
    show(f"{cache.folder} holds {cache.size() / GB:.3f} of at most {cache.limit / GB:g} GB.")
