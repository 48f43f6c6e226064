"""Segment discs and squares in noisy images with weighted cross-entropy and Dice loss."""

# part: other
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

SIZE = 20
CROP = 12
NUM_CLASSES = 3
EPOCHS = 2

torch.manual_seed(11)
rng = np.random.default_rng(11)

# part: data
rows, cols = np.mgrid[:SIZE, :SIZE]
masks = np.zeros((12, SIZE, SIZE), dtype=np.int64)
for canvas in masks:
    cy, cx, sy, sx = rng.integers(4, SIZE - 4, size=4)
    canvas[(rows - cy) ** 2 + (cols - cx) ** 2 <= 16] = 1
    canvas[np.maximum(np.abs(rows - sy), np.abs(cols - sx)) <= 2] = 2
palette = np.array([[60, 80, 70], [180, 90, 60], [90, 120, 200]])
images = palette[masks] + rng.normal(0, 25, size=(*masks.shape, 3))
images = images.clip(0, 255).astype(np.float32) / 255
channel_mean = images.mean(axis=(0, 1, 2))
channel_std = images.std(axis=(0, 1, 2))


class ShapeCrops(Dataset):
    def __init__(self, images, masks):
        self.images = images
        self.masks = masks

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        top, left = rng.integers(0, SIZE - CROP + 1, size=2)
        image = self.images[index, top : top + CROP, left : left + CROP]
        mask = self.masks[index, top : top + CROP, left : left + CROP]
        if rng.random() < 0.5:
            image = image[:, ::-1]
            mask = mask[:, ::-1]
        image = (image - channel_mean) / channel_std
        return torch.from_numpy(image).permute(2, 0, 1), torch.from_numpy(mask.copy())


loader = DataLoader(ShapeCrops(images, masks), batch_size=4, shuffle=True, num_workers=0)


# part: other
class TinyUNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU())
        self.down = nn.Sequential(nn.Conv2d(width, width, 3, stride=2, padding=1), nn.ReLU())
        self.head = nn.Conv2d(2 * width, NUM_CLASSES, 1)

    def forward(self, x):
        skip = self.stem(x)
        coarse = F.interpolate(self.down(skip), scale_factor=2)
        return self.head(torch.cat([skip, coarse], dim=1))


net = TinyUNet()

# part: loss
frequency = np.bincount(masks.ravel(), minlength=NUM_CLASSES) / masks.size
class_weight = torch.tensor(1 / np.sqrt(frequency), dtype=torch.float32)
cross_entropy = nn.CrossEntropyLoss(weight=class_weight)


def dice_loss(logits, target, smooth=1.0):
    probs = logits.softmax(dim=1)
    one_hot = F.one_hot(target, NUM_CLASSES).permute(0, 3, 1, 2).float()
    overlap = (probs * one_hot).sum(dim=(0, 2, 3))
    total = (probs + one_hot).sum(dim=(0, 2, 3))
    dice = (2 * overlap + smooth) / (total + smooth)
    return 1 - dice.mean()


# part: optimizer
optimizer = torch.optim.Adam(net.parameters(), lr=1e-2, weight_decay=1e-4)
scheduler = torch.optim.lr_scheduler.PolynomialLR(optimizer, total_iters=EPOCHS * len(loader), power=0.9)

# part: loop
net.train()
for epoch in range(EPOCHS):
    for inputs, target in loader:
        optimizer.zero_grad()
        logits = net(inputs)
        # part: loss
        loss = cross_entropy(logits, target) + 0.5 * dice_loss(logits, target)
        # part: loop
        loss.backward()
        optimizer.step()
        # part: optimizer
        scheduler.step()
        # part: other
        print(f"epoch {epoch} loss {loss.item():.6f}")
