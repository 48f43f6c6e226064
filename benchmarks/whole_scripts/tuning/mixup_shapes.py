"""Classify noisy striped images with a small CNN, using flips, mixup, label smoothing and a one-cycle schedule."""

# part: other
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

EPOCHS = 2
BATCH_SIZE = 16
NUM_CLASSES = 4
torch.manual_seed(11)
rng = np.random.default_rng(11)


# part: data
class StripeImages(Dataset):
    def __init__(self, count):
        self.labels = rng.integers(0, NUM_CLASSES, size=count)
        rows = np.linspace(0, np.pi, 12).reshape(1, 1, 12, 1)
        stripes = np.sin(rows * (self.labels.reshape(-1, 1, 1, 1) + 1))
        pixels = 120 + 60 * stripes + rng.normal(0, 25, size=(count, 3, 12, 12))
        self.images = pixels.clip(0, 255).astype(np.uint8)
        self.mean = self.images.mean(axis=(0, 2, 3)).reshape(3, 1, 1) / 255
        self.std = self.images.std(axis=(0, 2, 3)).reshape(3, 1, 1) / 255

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.images[index] / 255
        if rng.random() < 0.5:
            image = np.flip(image, axis=2)
        image = (image - self.mean) / self.std
        return torch.from_numpy(image.astype(np.float32)), int(self.labels[index])


def mixup(images, labels, alpha):
    lam = float(rng.beta(alpha, alpha))
    partner = torch.randperm(images.size(0))
    mixed = lam * images + (1 - lam) * images[partner]
    return mixed, labels, labels[partner], lam


train_set = StripeImages(48)
loader = DataLoader(train_set, batch_size=BATCH_SIZE, shuffle=True, num_workers=0)

# part: other
net = nn.Sequential(
    nn.Conv2d(3, 8, 3, padding=1, bias=False),
    nn.BatchNorm2d(8),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Conv2d(8, 8, 3, stride=2, padding=1),
    nn.ReLU(),
    nn.Flatten(),
    nn.Linear(72, NUM_CLASSES),
)

# part: optimizer
optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4, nesterov=True)
total_steps = EPOCHS * len(loader)
scheduler = torch.optim.lr_scheduler.OneCycleLR(
    optimizer, max_lr=0.1, total_steps=total_steps, pct_start=0.5, final_div_factor=4, cycle_momentum=False
)

# part: loop
for epoch in range(EPOCHS):
    net.train()
    for images, labels in loader:
        # part: data
        inputs, labels_a, labels_b, lam = mixup(images, labels, alpha=0.8)
        # part: loss
        logits = net(inputs)
        loss_a = F.cross_entropy(logits, labels_a, label_smoothing=0.1)
        loss_b = F.cross_entropy(logits, labels_b, label_smoothing=0.1)
        loss = lam * loss_a + (1 - lam) * loss_b
        # part: loop
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        # part: optimizer
        scheduler.step()
        # part: other
        print(f"epoch {epoch} loss {loss.item():.6f}")
