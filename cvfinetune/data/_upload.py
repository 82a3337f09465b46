"""Batches that stay bytes until they are on the GPU."""

from collections.abc import Sequence
from typing import Any

import chainer
import numpy as np
from PIL import Image

from cvfinetune.kernels import constant, takes_fast_path
from cvfinetune.preprocessing import Preprocessing


class BytesBatch(Sequence[Any]):
    """To any reader but `upload_batch`, it holds the dataset's usual examples."""

    def __init__(self, examples: list[tuple[np.ndarray, np.int32]], prepare: Preprocessing) -> None:
        self.examples, self.prepare = examples, prepare

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[n] for n in range(len(self))[index]]
        pixels, label = self.examples[index]
        return self.prepare.normalize(Image.fromarray(pixels)), label


@chainer.dataset.converter()
def upload_batch(batch: Any, device: Any) -> Any:
    """Stands in for Chainer's `concat_examples`, and gives the same numbers."""
    if not isinstance(batch, BytesBatch) or device is None:
        return chainer.dataset.concat_examples(batch, device)
    images, labels = zip(*batch.examples, strict=True)
    return normalized_on(device, images, batch.prepare), device.send(np.array(labels))


def normalized_on(device: Any, images: Sequence[np.ndarray], prepare: Preprocessing) -> Any:
    """Framed images in bytes, as the model's input on a device."""
    with chainer.using_device(device):
        if not takes_fast_path("upload", device.xp):
            return device.send(np.stack([prepare.normalize(Image.fromarray(a)) for a in images]))
        from cvfinetune.kernels.cuda import upload_images

        numbers = constant(np.asarray, prepare._scales), constant(np.asarray, prepare._shifts)
        return upload_images(images, *numbers, prepare.mirror, prepare.channel_order == "BGR")
