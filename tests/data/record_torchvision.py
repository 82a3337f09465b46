"""Prints the checksums that test_augmentations.py expects. Run it where torchvision is installed.

torchvision's own transforms run, on NumPy's random numbers in place of PyTorch's.
"""

import zlib
from unittest import mock

import numpy as np
from PIL import Image

SIDE, DRAWS = 48, 400


def photos(name):
    """Noise of low contrast. For the crop also strips, in which no random box fits."""
    strips = [(90, 60), (200, 9), (7, 150)] if name == "random_resized_crop" else [(SIDE, SIDE)]
    noise = np.random.RandomState(0).randint
    return [Image.fromarray(noise(20, 230, (h, w, 3)).astype(np.uint8)) for w, h in strips]


def drawn(name, transform):
    images = photos(name)
    for seed in range(DRAWS):
        np.random.seed(seed)
        yield np.asarray(transform(images[seed % len(images)]))


def checksum(arrays):
    return zlib.crc32(b"".join(array.tobytes() for array in arrays))


def torchvisions(name):
    import torch
    from torchvision import transforms as t

    def randint(*arguments, size=None, **_):
        return torch.tensor([np.random.randint(*arguments[: 2 if size else 1])])

    def uniform(tensor, low, high):
        return torch.tensor([np.random.uniform(float(low), float(high))], dtype=torch.float64)

    transform = {
        "random_resized_crop": t.RandomResizedCrop(SIDE),
        "vertical_flip": t.RandomVerticalFlip(),
        "trivial_augment": t.TrivialAugmentWide(),
        "rand_augment": t.RandAugment(),
        "random_erasing": t.Compose([t.PILToTensor(), t.RandomErasing(), t.ToPILImage()]),
    }[name]
    with (
        mock.patch.object(torch, "randint", randint),
        mock.patch.object(torch, "rand", side_effect=lambda _: 0.75 - 0.5 * np.random.randint(2)),
        mock.patch.object(torch.Tensor, "uniform_", uniform),
    ):
        return list(drawn(name, transform))


if __name__ == "__main__":
    names = "random_resized_crop vertical_flip trivial_augment rand_augment random_erasing"
    for name in names.split():
        print(f'"{name}": {checksum(torchvisions(name))},')
