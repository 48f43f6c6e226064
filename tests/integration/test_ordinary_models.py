"""Things that real recipes contain, and that must need no special care."""

import pytest
import torch
from helpers import hooked, where
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from paritylab import Recipe, compare
from paritylab.engines import DDP, FSDP2, ZeRO
from paritylab.examples import mlp, plant

MLP = mlp(width=16)


class Assorted(nn.Module):
    def __init__(self, odd_shapes=True):
        super().__init__()
        self.first, self.tied, self.frozen, self.unused = (nn.Linear(4, 4) for _ in range(4))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.empty = nn.Parameter(torch.zeros(0 if odd_shapes else 1, 4))
        self.gain = nn.Parameter(torch.tensor(1.5 if odd_shapes else [1.5]))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("mask", torch.tensor([0, 0, 0, -torch.inf]), persistent=False)

    def forward(self, x):
        x = self.frozen(self.tied(self.first(x).tanh())) * self.gain + self.empty.sum()
        return (x + self.mask).softmax(-1)


def recipe_of(model, optimizer=None, data=lambda step: torch.randn(7, 4)):
    def two_groups(model):
        matrices, others = ([p for p in model.parameters() if (p.dim() > 1) == wanted] for wanted in (True, False))
        return torch.optim.AdamW([{"params": matrices}, {"params": others, "lr": 0.01, "weight_decay": 0}])

    return Recipe(
        model=model, data=data, loss=lambda model, x: model(x).abs().square().mean(), optimizer=optimizer or two_groups
    )


def clean_and_sharp(reference, candidate, tensor):
    healthy = compare(reference, candidate, 4, device="cpu")
    assert healthy.verdict == "rounding", healthy
    faulty = compare(reference, plant(candidate, "scaled-gradient", tensor=tensor, step=2, size=1.01), 3, device="cpu")
    assert where(faulty) == (2, "gradient", tensor)


@pytest.mark.parametrize("engine", [ZeRO(find_unused_parameters=True), FSDP2()], ids=repr)
def test_frozen_unused_tied_empty_scalar_and_integer_tensors_on_uneven_batches(engine):
    reference = recipe_of(lambda: Assorted(not isinstance(engine, FSDP2)))  # FSDP2 refuses scalar and empty parameters
    clean_and_sharp(reference, reference.replace(engine=engine), "gain")


def test_complex_parameters():
    reference = recipe_of(
        lambda: nn.Linear(4, 4, dtype=torch.cfloat), data=lambda step: torch.randn(7, 4, dtype=torch.cfloat)
    )
    clean_and_sharp(reference, reference.replace(engine=DDP()), "weight")


@pytest.mark.parametrize("kind", ["SparseAdam", "SGD", "Adagrad"])
def test_sparse_gradients(kind):
    settings = {"lr": 0.1, "momentum": 0.9} if kind == "SGD" else {}
    optimizer = lambda model: getattr(torch.optim, kind)(list(model.parameters()), **settings)
    reference = recipe_of(lambda: nn.Embedding(50, 4, sparse=True), optimizer, lambda step: torch.randint(50, (7, 9)))
    clean_and_sharp(reference, reference.replace(microbatches=3), "weight")


@pytest.mark.parametrize("kind", ["Adafactor", "Muon", "RMSprop", "NAdam"])
def test_other_optimizers(kind):
    model = lambda: nn.Sequential(nn.Linear(4, 16, bias=False), nn.Tanh(), nn.Linear(16, 4, bias=False))
    reference = recipe_of(model, lambda model: getattr(torch.optim, kind)(model.parameters()))
    clean_and_sharp(reference, reference.replace(microbatches=3), "0.weight")


def test_a_shuffling_dataloader_with_workers_and_a_short_last_batch():
    loader = DataLoader(TensorDataset(torch.randn(21, 16), torch.arange(21) % 8), 8, shuffle=True, num_workers=2)
    reference = MLP.replace(data=loader)
    assert compare(reference, reference.replace(engine=DDP()), 3, device="cpu").verdict == "rounding"


def test_each_batch_is_fetched_once_from_a_function_or_a_generator(tmp_path):
    def data(step):
        with (tmp_path / "fetches").open("a") as log:
            log.write(f"{step} ")
        return MLP.data(step)

    for source in (data, (data(step) for step in range(100))):
        (tmp_path / "fetches").write_text("")
        reference = MLP.replace(data=source)
        assert compare(reference, reference.replace(engine=DDP()), 3, device="cpu").verdict == "rounding"
        assert (tmp_path / "fetches").read_text() == "0 1 2 "


def test_time_major_batches_with_a_split_and_a_summed_loss():
    reference = recipe_of(lambda: nn.GRU(4, 4), data=lambda step: torch.randn(5, 7, 4)).replace(
        loss=lambda model, x: model(x)[0].square().sum(),
        split=lambda x, index, parts: x.tensor_split(parts, dim=1)[index],
        loss_weight="sum",
    )
    clean_and_sharp(reference, reference.replace(engine=DDP()), "weight_hh_l0")


def test_a_users_own_wrapper_keeps_the_names_and_the_dropout_masks():
    class Wrapper(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner, _ = inner, torch.rand(3)

        def forward(self, x):
            return self.inner(x)

    reference = mlp(dropout=0.3)
    candidate = reference.replace(model=lambda: Wrapper(reference.model()))
    assert compare(reference, candidate, 3).verdict == "identical"
    assert where(compare(reference, plant(candidate, "zero-gradient", tensor="fc2.weight"), 1)) == (
        0,
        "gradient",
        "fc2.weight",
    )


def test_state_in_plain_attributes_and_hooks_on_both_sides():
    class Annealed(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.temperature = 1.0
            self.register_buffer("average", self.weight.detach().clone())

        def forward(self, x):
            return super().forward(x) / self.temperature

    def after_step(run):
        run.model.temperature *= 0.8
        run.model.average.lerp_(run.parameter("weight"), 0.5)
        run.parameter("bias").clamp_(-0.1, 0.1)

    reference = hooked(recipe_of(Annealed), after_step=after_step)
    clean_and_sharp(reference, reference.replace(microbatches=2), "weight")


def test_clipping_by_hand_equals_declared_clipping():
    candidate = hooked(
        MLP.replace(microbatches=2), after_backward=lambda run: nn.utils.clip_grad_norm_(run.model.parameters(), 0.05)
    )
    assert compare(MLP.replace(clip_norm=0.05), candidate, 3).verdict == "rounding"


def test_a_model_that_cannot_run_in_fp64():
    reference = MLP.replace(loss=lambda model, batch: MLP.loss(model, (batch[0].float(), batch[1])))
    clean_and_sharp(reference, reference.replace(microbatches=2), "fc2.weight")
