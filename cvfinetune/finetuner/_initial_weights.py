"""The weights that a run starts from."""

import logging
from typing import Any

import chainer

from cvfinetune._storage import read_checkpoint, state_of
from cvfinetune.data import DataConfig
from cvfinetune.errors import UserError, first_few
from cvfinetune.models import Model
from cvfinetune.models._hub import download_weights
from cvfinetune.models._keywords import select
from cvfinetune.models._weights import Weights
from cvfinetune.options import Options

_logger = logging.getLogger(__name__)


def find_weights(options: Options, config: DataConfig, clf: chainer.Link) -> Weights | None:
    if options.from_scratch:
        return None
    if options.load_parts:
        return _assemble(options.part_paths, clf)
    weights = _whole(options, config, clf.model).below(options.load_path)
    weights.maybe_mirrored &= not (options.legacy_mirror or options.swap_channels)
    return weights


def _whole(options: Options, config: DataConfig, model: Model) -> Weights:
    if path := options.load or options.weights:
        return Weights.read(path)
    named = config.weights_path(options.model_type, options.pretrained_on)
    if named is not None:
        if named.exists() or options.pretrained_on != "imagenet" or not model.hub_id:
            return Weights.read(named)
        _logger.warning("%s does not exist. Using %s from the hub.", named, model.hub_id)
    return download_weights(model)


def _assemble(paths: dict[str, str], clf: chainer.Link) -> Weights:
    """Class names come with the head, and preprocessing with the first stage."""
    sources = {k: Weights.of_archive(path, read_checkpoint(path)) for k, path in paths.items()}
    model = clf.model
    first = f"/model/{next(stage for stage in model.stages() if stage.links).links[0]}/"
    head = f"/model/{model.clf_layer_name}/"
    descriptions: list[dict[str, Any]] = []
    for prefix in (first, head):
        owners = (k for k in sources if any(p.startswith(prefix) for p in select(clf, k)))
        source = sources[next(owners, next(iter(sources)))]
        descriptions.append(source.description)
        if prefix == first:  # its variant decides which tensors there are
            model.adapt_to(source.model_arrays)

    owner: dict[str, str] = {}
    for keyword in sources:
        for path in sorted(select(clf, keyword)):
            if owner.setdefault(path[1:], keyword) != keyword:
                raise UserError(
                    f"--load_parts: {owner[path[1:]]!r} and {keyword!r} overlap, in {path[1:]}. "
                    "Name each part once."
                )
    if uncovered := sorted(state_of(clf).keys() - owner.keys()):
        raise UserError(
            f"--load_parts leaves {first_few(uncovered, 3)} uncovered. Name every part, as in "
            "backbone=RUN_A head=RUN_B, or the whole with --load."
        )
    for keyword, source in sources.items():
        keys = [key for key in owner if owner[key] == keyword]
        holds = source.description.get("model_type", "another model")
        if lacking := [key for key in keys if key not in source.arrays]:
            raise UserError(f"{source.source} holds {holds}, without {first_few(lacking, 3)}.")
        variants = source.description.get("variant"), descriptions[0].get("variant")
        if variants[0] != variants[1] and not all(f"/{key}".startswith(head) for key in keys):
            raise UserError(
                f"--load_parts: the variants {' and '.join(map(str, variants))} differ."
            )

    arrays = {key: sources[keyword].arrays[key] for key, keyword in owner.items()}
    description = descriptions[0] | {"class_names": descriptions[1].get("class_names")}
    return Weights(" and ".join(dict.fromkeys(paths.values())), arrays, description)
