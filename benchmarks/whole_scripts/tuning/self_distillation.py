"""Self-distillation on two noisy views of unlabelled vectors, with a centred and sharpened EMA teacher."""

# part: other
import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


# part: data
def make_loader(generator):
    prototypes = torch.randn(5, 16, generator=generator)
    cluster = torch.randint(5, (72,), generator=generator)
    points = prototypes[cluster] + 0.4 * torch.randn(72, 16, generator=generator)
    return DataLoader(TensorDataset(points), batch_size=24, shuffle=True, generator=generator, num_workers=0)


def random_view(x):
    gain = 0.8 + 0.4 * torch.rand(x.shape[0], 1)
    return gain * x + 0.2 * torch.randn_like(x)


# part: other
class Trainer:
    def __init__(self, student, loader, out_dim):
        self.student = student
        self.loader = loader
        # part: averaging
        self.teacher = copy.deepcopy(student)
        self.teacher.requires_grad_(False)
        self.teacher.eval()
        self.momentum = 0.9
        # part: loss
        self.student_temp = 0.2
        self.teacher_temp = 0.07
        self.center = torch.zeros(out_dim)
        # part: optimizer
        self.optimizer = torch.optim.AdamW(student.parameters(), lr=5e-3, weight_decay=0.04)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, T_max=6, eta_min=5e-4)

    # part: loss
    def cross_view_loss(self, student_logits, teacher_logits):
        targets = F.softmax((teacher_logits - self.center) / self.teacher_temp, dim=-1)
        log_probs = F.log_softmax(student_logits / self.student_temp, dim=-1)
        return -(targets * log_probs).sum(dim=-1).mean()

    def compute_loss(self, first, second):
        with torch.no_grad():
            teacher_first = self.teacher(first)
            teacher_second = self.teacher(second)
        loss_first = self.cross_view_loss(self.student(first), teacher_second)
        loss_second = self.cross_view_loss(self.student(second), teacher_first)
        batch_center = torch.cat([teacher_first, teacher_second]).mean(dim=0)
        self.center = 0.8 * self.center + 0.2 * batch_center
        return (loss_first + loss_second) / 2

    # part: averaging
    @torch.no_grad()
    def update_teacher(self):
        for teacher_param, student_param in zip(self.teacher.parameters(), self.student.parameters()):
            teacher_param.mul_(self.momentum)
            teacher_param.add_(student_param, alpha=1 - self.momentum)

    # part: loop
    def train_step(self, batch):
        # part: data
        first = random_view(batch)
        second = random_view(batch)
        # part: loss
        loss = self.compute_loss(first, second)
        # part: loop
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        # part: optimizer
        self.scheduler.step()
        # part: averaging
        self.update_teacher()
        # part: other
        return loss.item()

    # part: loop
    def fit(self, epochs):
        self.student.train()
        for epoch in range(epochs):
            for (batch,) in self.loader:
                loss = self.train_step(batch)
                # part: other
                print(f"[epoch {epoch}] distillation loss = {loss:.6f}")


if __name__ == "__main__":
    torch.manual_seed(23)
    network = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 10))
    # part: data
    train_loader = make_loader(torch.Generator().manual_seed(24))
    # part: other
    trainer = Trainer(network, train_loader, out_dim=10)
    # part: loop
    trainer.fit(epochs=2)
