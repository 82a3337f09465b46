"""Pretrained weights from the Hugging Face hub."""

import logging
from pathlib import Path

from cvfinetune.errors import UserError
from cvfinetune.models._base import Model
from cvfinetune.models._weights import Weights

_logger = logging.getLogger(__name__)
_PATIENCE_SECONDS = 10


def download_weights(model: Model) -> Weights:
    """The model's ImageNet weights. Once they are cached, the network is left alone."""
    if model.hub_id is None:
        raise UserError(
            f"{model.model_type} has no weights on the hub. Name a file with --weights or under "
            "MODELS in data.yml, or use --from_scratch."
        )
    _fetch(model.hub_id, "config.json")  # `Weights.read` finds it beside the weights
    return Weights.read(_fetch(model.hub_id, "model.safetensors"))


def _fetch(repository: str, filename: str) -> Path:
    import huggingface_hub as hub

    cached = hub.try_to_load_from_cache(repository, filename)
    if isinstance(cached, str):
        return Path(cached)
    try:
        # The download itself retries for a long time before it gives up.
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, filename), timeout=_PATIENCE_SECONDS)
        _logger.info("Downloading %s of %s", filename, repository)
        return Path(hub.hf_hub_download(repository, filename))
    except Exception as error:  # its kinds depend on the HTTP library that the client uses
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UserError(
            f"Cannot download {repository} from the Hugging Face hub, and it is not cached "
            f"({reason}). Run `hf download {repository}` where there is a network, or name a file "
            "with --weights, or use --from_scratch."
        ) from error
