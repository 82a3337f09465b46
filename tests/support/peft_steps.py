"""A small transformer in timm's layout.

Run beside peft and timm, this file prints peft_steps.json: ten steps of LoRA on that model.
"""

import json

import numpy as np
import safetensors.numpy

SHAPE = {"embed_dim": 16, "depth": 3, "num_heads": 2, "patch_size": 4, "img_size": 16}
ARCHITECTURE = "vit_small_patch14_dinov2"  # it has layer scales
IMAGES = np.random.default_rng(1).standard_normal((10, 4, 3, 16, 16), np.float32)
LABELS = np.arange(40).reshape(10, 4) % 3


def timm_weights():
    rng, width = np.random.default_rng(0), SHAPE["embed_dim"]
    layers = {"patch_embed.proj": (width, 3, 4, 4), "norm": (width,), "head": (3, width)}
    shapes = {"cls_token": (1, 1, width), "pos_embed": (1, 17, width)}
    for block in (f"blocks.{n}" for n in range(SHAPE["depth"])):
        layers |= {f"{block}.norm{n}": (width,) for n in (1, 2)}
        layers |= {f"{block}.attn.qkv": (3 * width, width), f"{block}.attn.proj": (width, width)}
        layers |= {f"{block}.mlp.fc1": (4 * width, width), f"{block}.mlp.fc2": (width, 4 * width)}
        shapes |= {f"{block}.ls{n}.gamma": (width,) for n in (1, 2)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    arrays = {key: rng.normal(0, 0.2, shape) for key, shape in shapes.items()}
    scales = [key for key in arrays if key.endswith(("gamma", "weight")) and arrays[key].ndim == 1]
    return {key: (array + (key in scales)).astype(np.float32) for key, array in arrays.items()}


def write_folder(path, shards=1, factor=1):
    """As timm saves a model for the hub."""
    path.mkdir(parents=True, exist_ok=True)
    images = {"input_size": [3, 16, 16], "crop_pct": 1.0, "interpolation": "bilinear"}
    images |= {"mean": [0.5] * 3, "std": [0.5] * 3}
    config = {"architecture": ARCHITECTURE, "num_classes": 3, "model_args": SHAPE}
    (path / "config.json").write_text(json.dumps(config | {"pretrained_cfg": images}))
    arrays = {key: array * factor for key, array in timm_weights().items()}
    names = (
        [f"model-{n}.safetensors" for n in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    homes = {key: names[n % shards] for n, key in enumerate(arrays)}
    for name in names:
        safetensors.numpy.save_file(
            {k: a for k, a in arrays.items() if homes[k] == name}, path / name
        )
    if shards > 1:
        (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return path


def first_down(block, layer):
    return np.random.default_rng([block, layer]).uniform(-0.25, 0.25, (2, 16)).astype(np.float32)


def record_peft():
    import peft
    import timm
    import torch

    model = timm.create_model(ARCHITECTURE, num_classes=3, **SHAPE)
    model.load_state_dict({key: torch.from_numpy(array) for key, array in timm_weights().items()})
    adapters = {"r": 2, "lora_alpha": 2, "target_modules": ["attn.qkv", "attn.proj"]}
    model = peft.get_peft_model(model, peft.LoraConfig(**adapters, modules_to_save=["head"]))
    for n, block in enumerate(model.blocks):
        for m, layer in enumerate((block.attn.qkv, block.attn.proj)):
            layer.lora_A["default"].weight.data = torch.from_numpy(first_down(n, m))
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer, losses = torch.optim.AdamW(trained, 0.01, eps=1e-12, weight_decay=0.1), []
    for images, labels in zip(torch.from_numpy(IMAGES), torch.from_numpy(LABELS), strict=True):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(model(images), labels))
        losses[-1].backward()
        optimizer.step()
    logits = model.merge_and_unload()(torch.from_numpy(IMAGES[0]))
    versions = {module.__name__: module.__version__ for module in (peft, timm, torch)}
    return versions | {"losses": [loss.item() for loss in losses], "merged logits": logits.tolist()}


if __name__ == "__main__":
    print(json.dumps(record_peft(), indent=1))
