"""timm and transformers as oracles. It runs in a Python that has them, and not cvfinetune.

python libraries.py record tests/models/libraries.json   small models, and a few of their numbers
python libraries.py run FOLDER_OR_ID... OUT              outputs and gradients in full
python libraries.py predict PHOTO FOLDER...              logits, by the folder's own preprocessing
python libraries.py registered                           timm's shapes, and small models' logits
"""

import json
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np

_TOKENS = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
_TOWER = _TOKENS | {"image_size": 12, "intermediate_size": 20}
_TEXT = {"hidden_size": 8, "num_hidden_layers": 0, "num_attention_heads": 1, "vocab_size": 4}
_BOTH = {"vision_config": _TOWER, "text_config": _TEXT}
_NAFLEX = _BOTH | {"vision_config": _TOKENS | {"num_patches": 9, "intermediate_size": 20}}
_SLIM = {"depths": [1, 1, 2, 1], "dims": [8, 16, 20, 24]}
TRANSFORMERS = {
    "Dinov2WithRegistersForImageClassification": _TOKENS | {"image_size": 20, "num_labels": 4},
    "CLIPModel": _BOTH,
    "CLIPVisionModelWithProjection": _TOWER | {"hidden_act": "gelu"},
    "CLIPForImageClassification": _BOTH,
    "SiglipVisionModel": _TOWER,
    "SiglipForImageClassification": _BOTH,
    "Siglip2Model": _NAFLEX,
}
TIMM = {
    "convnext_tiny": _SLIM,
    "convnextv2_atto": _SLIM | {"head_hidden_size": 6, "stem_type": "overlap_tiered"},
    "convnext_zepto_rms_ols": _SLIM | {"head_norm_first": True, "global_pool": "max"},
    "test_efficientnet": {},
    "tf_efficientnet_lite0": {},
    "mobilenetv3_small_050": {},
}


def tensor(key, shape):
    """Weights under which every layer shows in the output."""
    values = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
    if key.endswith("num_batches_tracked"):
        return np.zeros(shape, np.int64)
    if len(shape) == 1:
        is_scale = key.endswith(("weight", "running_var", "gamma", "lambda1"))
        return (np.exp(0.2 * values) if is_scale else 0.2 * values).astype(np.float32)
    return np.asarray(values / np.sqrt(np.prod(shape[1:])), np.float32)


def images(height, width):
    return np.random.RandomState(height).standard_normal((3, 3, height, width)).astype(np.float32)


def direction(key, shape):
    """The gradient's product with these stands for all of its tensors."""
    return np.random.RandomState(zlib.crc32(key[::-1].encode())).standard_normal(shape)


def _load(source):
    import timm
    import transformers

    if source.startswith("timm/"):
        return timm.create_model(f"hf-hub:{source}", pretrained=True)
    if not Path(source).is_dir():
        return transformers.AutoModel.from_pretrained(source)
    config = json.loads(Path(source, "config.json").read_text())
    if "architecture" in config:
        return timm.create_model(f"local-dir:{source}", pretrained=True)
    cls = getattr(transformers, config["architectures"][0])
    model, report = cls.from_pretrained(source, output_loading_info=True)
    assert not any(report.values()), report
    return model


def _outputs(model, x):
    """Logits, or without a head the pooled features. Positions are resampled for any size."""
    import torch

    if not hasattr(model, "config"):
        return model(x)
    name, tower = type(model).__name__, getattr(model, "vision_model", model)
    options = {} if name.startswith(("Dinov2", "ResNet")) else {"interpolate_pos_encoding": True}
    if name.startswith("Siglip2"):
        patch = tower.config.patch_size
        grid = x.unfold(2, patch, patch).unfold(3, patch, patch).permute(0, 2, 3, 4, 5, 1)
        x = grid.flatten(3).flatten(1, 2)
        shapes = torch.tensor([grid.shape[1:3]] * len(x))
        return tower(x, torch.ones(x.shape[:2], dtype=torch.int32), shapes).pooler_output
    if "Classification" in name:
        return model(x, **options).logits
    return tower(x, **options).pooler_output


def _run(model, size, train):
    """The outputs, and the gradients of their product with `direction`, by the file's keys."""
    import torch

    model.train(train).zero_grad()
    y = _outputs(model, torch.from_numpy(images(*size)).to(next(model.parameters()).dtype))
    y.backward(torch.from_numpy(direction("y", y.shape)).to(y.dtype))
    state = {key: array.clone() for key, array in model.state_dict().items()}
    gradients = {key: torch.zeros_like(array) for key, array in state.items()}
    gradients |= {key: p.grad for key, p in model.named_parameters() if p.grad is not None}
    model.load_state_dict(gradients)  # transformers renames them as it saves
    with tempfile.TemporaryDirectory() as folder:
        saved = _save(model, folder)
    model.load_state_dict(state)
    return y.detach().numpy(), saved


def _save(model, folder):
    import safetensors.numpy
    from timm.models._hub import save_for_hf

    if hasattr(model, "config"):
        model.save_pretrained(folder)
    else:
        save_for_hf(model, folder, safe_serialization=True)
    return safetensors.numpy.load_file(Path(folder, "model.safetensors"))


def record(path):
    import safetensors.numpy
    import timm
    import transformers

    cases = {}
    for name, arguments in (TRANSFORMERS | TIMM).items():
        if name in TIMM:
            model, sizes = timm.create_model(name, num_classes=4, **arguments), [(64, 75)]
        else:
            cls, sizes = getattr(transformers, name), [(12, 12), (8, 8), (30, 21)]
            model = cls(cls.config_class(**arguments))
        with tempfile.TemporaryDirectory() as folder:
            shapes = {key: array.shape for key, array in _save(model, folder).items()}
            arrays = {key: tensor(key, shape) for key, shape in shapes.items()}
            safetensors.numpy.save_file(arrays, Path(folder, "model.safetensors"), {"format": "pt"})
            config = json.loads(Path(folder, "config.json").read_text())
            model, runs = _load(folder).double(), []
        modes = [False, True] if any("running_" in key for key in shapes) else [False]
        for size, train in ((size, train) for size in sizes for train in modes):
            y, gradients = _run(model, size, train)
            terms = [(g * direction(key, g.shape)).sum() for key, g in gradients.items()]
            numbers = {"slope": sum(terms), "scale": np.linalg.norm(terms)}
            runs.append({"size": size, "train": train, "y": y[0].round(7).tolist(), **numbers})
        cases[name] = {"config": config, "shapes": shapes, "runs": runs}
    lines = (f"{json.dumps(k)}:{json.dumps(v, separators=(',', ':'))}" for k, v in cases.items())
    Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def run(*arguments):
    *sources, out = arguments
    for index, source in enumerate(sources):
        model = _load(source)
        y, gradients = _run(getattr(model, "vision_model", model).double(), (224, 224), False)
        np.savez(Path(out, str(index)), y=y, **{k: g.astype("f") for k, g in gradients.items()})


def predict(photo, *folders):
    import timm
    import transformers
    from PIL import Image

    image, found = Image.open(photo), {}
    for folder in folders:
        model = _load(folder).eval()
        if hasattr(model, "config"):
            x = transformers.AutoImageProcessor.from_pretrained(folder)(image, return_tensors="pt")
            x, names = x["pixel_values"], list(model.config.id2label.values())
            y = transformers.AutoModelForImageClassification.from_pretrained(folder)(x).logits
        else:
            transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
            x, names = transform(image)[None], model.pretrained_cfg["label_names"]
            y = model(x)
        found[folder] = {"x": x.tolist(), "y": y.tolist(), "names": names}
    print(json.dumps(found))


def registered():
    import timm
    import torch

    found = {}
    for name in timm.list_models(["*convnext*", "*efficientnet*", "*mobilenetv3*", "tinynet*"]):
        with torch.device("cpu" if "pruned" in name else "meta"):
            model = timm.create_model(name, num_classes=4).eval()
        shapes = {key: tuple(array.shape) for key, array in model.state_dict().items()}
        found[name] = {"shapes": shapes, "y": None}
        if sum(p.numel() for p in model.parameters()) < 9e6:
            state = {key: torch.from_numpy(tensor(key, shape)) for key, shape in shapes.items()}
            model.load_state_dict(state, assign=True)
            found[name]["y"] = model(torch.from_numpy(images(64, 75)[:1])).tolist()
    print(json.dumps(found))


if __name__ == "__main__":
    commands = {"record": record, "run": run, "predict": predict, "registered": registered}
    commands[sys.argv[1]](*sys.argv[2:])
