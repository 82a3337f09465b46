"""Pretrained weights from the Hugging Face hub, or from a folder that is laid out as there."""

import logging
import re
from pathlib import Path

from cvfinetune.errors import UserError
from cvfinetune.models._base import Model
from cvfinetune.models._config import PROCESSOR_FILE, has_processor, reading
from cvfinetune.models._weights import Weights

_logger = logging.getLogger(__name__)
_PATIENCE_SECONDS = 10


def is_hub_id(name: str) -> bool:
    is_file = name.endswith((".npz", ".safetensors"))
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not is_file


def download_weights(model: Model) -> Weights:
    """The model's pretrained weights. Once they are cached, the network is left alone."""
    if published := model.published_weights():
        return Weights.read(published)
    if model.hub_id is None:
        raise UserError(
            f"{model.model_type} has no weights on the hub. Name a file with --weights or under "
            "MODELS in data.yml, or use --from_scratch."
        )
    return fetch_weights(model.hub_id)


def fetch_weights(repository: str) -> Weights:
    fetch_configs(repository)  # `Weights.read` finds them beside the weights
    return Weights.read(_fetch(repository, "model.safetensors"))


def fetch_configs(repository: str) -> Path:
    """The config.json of a hub id or a folder, with the other config files beside it."""
    path = _fetch(repository, "config.json")
    with reading(path) as config:
        if has_processor(config):
            _fetch(repository, PROCESSOR_FILE)
    return path


def _fetch(repository: str, filename: str) -> Path:
    if Path(repository).is_absolute():
        return Path(repository, filename)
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
