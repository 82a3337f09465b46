"""The peer of whole runs: a tuned PyTorch script. Prints its accuracy on the test images.

Its argument is a JSON file: {"train": [[path, label], ...], "test": [...]}. With
"whole_frame": true, it squashes each photo to 224 px, and does not crop.
"""

import json
import sys
from pathlib import Path

import timm
import torch
from PIL import Image
from torchvision import transforms as T

EPOCHS, BATCH = 5, 32


class Photos(torch.utils.data.Dataset):
    def __init__(self, samples, *steps):
        normalize = T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        self.samples = samples
        self.transform = T.Compose([*steps, T.ToTensor(), normalize])

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        return self.transform(Image.open(path).convert("RGB")), label


def main():
    torch.manual_seed(0)
    samples = json.loads(Path(sys.argv[1]).read_text())
    random, central = ([T.Resize(256), crop(224)] for crop in (T.RandomCrop, T.CenterCrop))
    if samples.get("whole_frame"):
        random = central = [T.Resize((224, 224))]
    train = Photos(samples["train"], *random, T.RandomHorizontalFlip())
    batches = torch.utils.data.DataLoader(train, BATCH, shuffle=True)
    classes = 1 + max(label for _, label in samples["train"])
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=classes)
    model = model.to(memory_format=torch.channels_last)
    backbone = [param for name, param in model.named_parameters() if not name.startswith("fc.")]
    groups = [{"params": backbone}, {"params": model.fc.parameters()}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, [1e-3, 1e-2], EPOCHS * len(batches), pct_start=0.25
    )
    for _ in range(EPOCHS):
        for images, labels in batches:
            logits = model(images.contiguous(memory_format=torch.channels_last))
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.1).backward()
            optimizer.step()
            schedule.step()

    model.eval()
    right, test = 0, Photos(samples["test"], *central)
    with torch.inference_mode():
        for images, labels in torch.utils.data.DataLoader(test, BATCH):
            logits = model(images.contiguous(memory_format=torch.channels_last))
            right += (logits.argmax(1) == labels).sum().item()
    print(right / len(test))


if __name__ == "__main__":
    main()
