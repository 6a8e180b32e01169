"""Lightning with two workers, which run a median filter on the full-size image before they resize it."""

import io
import random

import lightning as L
import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageFilter
from steplog import FIXED, step_ended
from torch import nn


class Photos(torch.utils.data.Dataset):
    def __init__(self):
        buf = io.BytesIO()
        Image.fromarray(np.random.randint(0, 255, (32, 32, 3), np.uint8)).resize((192, 192)).save(buf, "JPEG")
        self.jpeg = buf.getvalue()

    def __len__(self):
        return 100000

    def augment(self, img):
        if FIXED:
            img = img.resize((48, 48))
        img = img.rotate(random.uniform(-15, 15), Image.BILINEAR)
        img = img.filter(ImageFilter.MedianFilter(3))  # the fault
        img = ImageEnhance.Color(img).enhance(random.uniform(0.8, 1.2))
        return img.resize((48, 48))

    def __getitem__(self, i):
        img = self.augment(Image.open(io.BytesIO(self.jpeg)).convert("RGB"))
        return torch.from_numpy(np.array(img)).permute(2, 0, 1).float() / 255, i % 10


def block(inputs, outputs, stride):
    return [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()]


class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            *block(3, 32, 1),
            *block(32, 64, 2),
            *block(64, 64, 1),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(64, 10),
        )

    def training_step(self, batch, i):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def on_train_batch_end(self, *args):
        step_ended()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    L.Trainer(max_epochs=100, logger=False, enable_checkpointing=False, enable_progress_bar=False).fit(
        Net(), torch.utils.data.DataLoader(Photos(), batch_size=16, num_workers=2)
    )
