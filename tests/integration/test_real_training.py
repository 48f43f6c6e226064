"""Updates, floors and causes on models and optimizers as people use them."""

import re

import pytest
import torch
from helpers import hooked, where
from torch import nn
from torch.optim import LBFGS, SGD, AdamW

from paritylab import Recipe, compare
from paritylab.engines import FSDP1, FSDP2
from paritylab.examples import mlp, plant


def layers():
    return nn.Sequential(nn.Linear(12, 24), nn.Tanh(), nn.Linear(24, 8))


def squared_error(model, batch):
    return (model(batch).float() - batch[:, :8].float().sin()).square().mean()


BASE = Recipe(
    model=layers,
    data=lambda step: torch.randn(16, 12),
    loss=squared_error,
    optimizer=lambda model: AdamW(model.parameters(), lr=0.01),
)
SPLIT = BASE.replace(microbatches=2)


def verdict_of(reference, candidate, steps=3, **settings):
    result = compare(reference, candidate, steps, device="cpu", **settings)
    return result.verdict if result.ok else repr(result)


def rescaling_updates(recipe, factor):
    """From step 1, the first weight moves by `factor` times its update."""
    before = {}

    def keep(run):
        before.setdefault(run.step, run.parameter("0.weight").clone())  # a closure calls it again

    def rescale(run):
        if run.step >= 1:
            weight = run.parameter("0.weight")
            weight.copy_(before[run.step].float() + factor * (weight.float() - before[run.step].float()))

    return hooked(recipe, after_backward=keep, after_step=rescale)


# Each update is about one rounding of its weight.
BF16_WEIGHTS = BASE.replace(
    model=lambda: layers().bfloat16(),
    data=lambda step: torch.randn(16, 12).bfloat16(),
    optimizer=lambda model: AdamW(model.parameters(), lr=1e-3),
)


@pytest.mark.parametrize(("factor", "signature"), [(0, "not updated"), (-1, "sign flipped")])
def test_bf16_weights_that_stand_still_or_move_uphill(factor, signature):
    result = compare(BF16_WEIGHTS, rescaling_updates(BF16_WEIGHTS.replace(microbatches=2), factor), 2, device="cpu")
    assert (*where(result), result.first.signature) == (1, "parameter", "0.weight", signature)


def test_healthy_bf16_weights_are_clean_with_another_optimizer_kernel():
    fused = BF16_WEIGHTS.replace(optimizer=lambda model: AdamW(model.parameters(), lr=1e-3, fused=True), microbatches=2)
    assert verdict_of(BF16_WEIGHTS, fused, 4) == "rounding"


def test_a_clean_half_precision_verdict_says_how_small_a_fault_it_could_see():
    half = BASE.replace(precision="bf16")
    result = compare(half, half.replace(microbatches=2), 2, device="cpu")
    promise = re.search(r"An error of ([\d.]+)% in a typical .* found, or one of ([\d.]+)% if", result.summary)
    assert result.verdict == "rounding" and float(promise[1]) < 0.01 < 0.1 < float(promise[2]) < 10, result
    noisy = plant(half.replace(microbatches=2), "noisy-gradient", tensor="0.weight", size=2 * float(promise[1]) / 100)
    assert where(compare(half, noisy, 1, device="cpu")) == (0, "gradient", "0.weight")


def test_fp64_weights_rounded_to_fp32_are_lost_precision():
    exact = BASE.replace(
        model=lambda: layers().double(),
        data=lambda step: torch.randn(16, 12).double(),
        loss=lambda model, batch: (model(batch) - 1).square().mean(),
    )
    assert verdict_of(exact, exact.replace(microbatches=2), 2) == "rounding"
    rounded = hooked(exact, after_step=lambda run: (weight := run.parameter("2.weight")).copy_(weight.float()))
    result = compare(exact, rounded, 2, device="cpu")
    assert (*where(result), result.first.signature) == (0, "parameter", "2.weight", "lost precision")
    assert "fp32" in result.first.cause


def muon_and_adamw(model):
    matrices, vectors = ([p for p in model.parameters() if p.dim() == dims] for dims in (2, 1))
    return [torch.optim.Muon(matrices, lr=0.02), AdamW(vectors, lr=0.01)]


MUON = BASE.replace(optimizer=muon_and_adamw)


def test_muon_beside_adamw_is_clean_under_fsdp2():
    assert verdict_of(MUON, MUON.replace(engine=FSDP2())) == "rounding"


def test_the_floor_of_muons_bf16_iteration_does_not_hide_a_longer_update():
    result = compare(MUON, rescaling_updates(MUON.replace(microbatches=2), 1.2), 2, device="cpu")
    assert where(result) == (1, "parameter", "0.weight")
    assert result.first.ratio == pytest.approx(1.2, abs=0.02)


class SharpnessAware(SGD):
    def __init__(self, parameters, radius):
        super().__init__(parameters, lr=0.1, momentum=0.9)
        self.radius = radius

    def step(self, closure):
        parameters = self.param_groups[0]["params"]
        with torch.no_grad():
            length = torch.stack([p.grad.norm() for p in parameters]).norm()
            moves = [p.grad * (self.radius / length) for p in parameters]
            torch._foreach_add_(parameters, moves)
        closure()
        with torch.no_grad():
            torch._foreach_sub_(parameters, moves)
        super().step()


@pytest.mark.parametrize("drift", [True, False])
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda model: LBFGS(model.parameters(), lr=0.3, max_iter=3),
        lambda model: SharpnessAware(model.parameters(), 0.05),
    ],
    ids=["LBFGS", "SAM"],
)
def test_optimizers_that_take_a_closure_are_clean(optimizer, drift):
    reference = BASE.replace(optimizer=optimizer)
    assert verdict_of(reference, reference.replace(microbatches=2), drift=drift) == "rounding"


def test_a_longer_lbfgs_update_is_found():
    reference = BASE.replace(optimizer=lambda model: LBFGS(model.parameters(), lr=0.3, max_iter=3))
    result = compare(reference, rescaling_updates(reference.replace(microbatches=2), 1.1), 2, device="cpu")
    assert where(result)[0] == 1


def test_a_fault_inside_a_closures_step_is_found():
    reference, candidate = (
        BASE.replace(optimizer=lambda model, radius=radius: SharpnessAware(model.parameters(), radius))
        for radius in (0.05, 0.1)
    )
    assert where(compare(reference, candidate.replace(microbatches=2), 2, device="cpu"))[:2] == (0, "optimizer")


def test_channels_last_batchnorm_is_clean_and_a_fault_beside_it_is_found():
    def model():
        stem = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU(), nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)]
        return nn.Sequential(*stem, nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))

    # Its less accurate sums show where there are many pixels, with a mean far from zero.
    reference = BASE.replace(
        model=model,
        data=lambda step: (torch.rand(8, 3, 48, 48) + torch.rand(8, 3, 1, 1) + 1, torch.randint(4, (8,))),
        loss=lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1]),
    )
    candidate = reference.replace(model=lambda: model().to(memory_format=torch.channels_last))
    result = compare(
        reference, plant(candidate, "scaled-gradient", tensor="3.weight", step=2, size=1.05), 3, device="cpu"
    )
    assert where(result) == (2, "gradient", "3.weight")


class SpoilsItsLastRow(nn.Sequential):
    def forward(self, x):
        output = super().forward(x)
        return torch.cat([output[:-1], output[-1:] * 1.02])


def test_a_fault_that_the_whole_batch_hides_in_its_padding_is_no_floor():
    def padded(step):
        return torch.cat([torch.randn(15, 12), torch.zeros(1, 12)])

    def loss(model, batch):
        return ((model(batch) - batch[:, :8].sin()).square() * batch[:, :1].ne(0)).mean()

    reference = BASE.replace(data=padded, loss=loss)
    candidate = reference.replace(model=lambda: SpoilsItsLastRow(*layers()), microbatches=2)
    assert compare(reference, candidate, 1, device="cpu").verdict == "diverged"


class Experts(nn.Module):
    """One activation module sees all rows, sorted by their expert."""

    def __init__(self):
        super().__init__()
        self.router, self.act = nn.Linear(12, 3), nn.GELU()
        self.up, self.down = nn.Parameter(torch.randn(3, 12, 16) / 4), nn.Parameter(torch.randn(3, 16, 8) / 4)

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).max(-1)
        order = chosen.argsort(stable=True)
        hidden = self.act(torch.einsum("ri,rih->rh", x[order], self.up[chosen[order]]))
        output = torch.einsum("rh,rho->ro", hidden, self.down[chosen[order]])
        return output[order.argsort()] * weights[:, None]


@pytest.mark.parametrize(
    "changes",
    [{"microbatches": 2}, {"microbatches": 2, "precision": "bf16"}, {"engine": FSDP2(param_dtype="bf16")}],
    ids=["fp32", "autocast", "bf16 weights"],
)
def test_rows_sorted_by_expert_raise_no_alarm_and_take_no_blame(changes):
    reference = BASE.replace(model=Experts)
    candidate = plant(reference.replace(**changes), "scaled-gradient", tensor="down", step=2)
    result = compare(reference, candidate, 3, device="cpu")
    assert (*where(result), result.first.signature) == (2, "gradient", "down", "constant ratio")
    assert result.first.module is None


def test_a_nan_is_put_on_the_side_that_has_it():
    spoiled = plant(BASE, "nan-gradient", tensor="0.weight", step=1)
    in_candidate = compare(BASE, spoiled, 3, device="cpu")
    assert (*where(in_candidate), in_candidate.first.signature) == (1, "gradient", "0.weight", "non-finite")
    for drift in (True, False):
        in_reference = compare(spoiled, BASE, 3, device="cpu", drift=drift)
        assert in_reference.verdict == "inconclusive", in_reference
        assert "the reference's gradient of 0.weight turns NaN or infinite at step 1" in in_reference.reason


class LowRank(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(12, 8).requires_grad_(False)
        self.a, self.b = nn.Parameter(torch.randn(12, 2)), nn.Parameter(torch.zeros(2, 8))

    def forward(self, x):
        return self.frozen(x) + x @ self.a @ self.b


@pytest.mark.parametrize("microbatches", [1, 2])
def test_loras_first_gradient_is_zero_and_its_sensitivity_is_finite(microbatches):
    reference = BASE.replace(model=LowRank)
    result = compare(reference, reference.replace(microbatches=microbatches), 3, device="cpu")
    assert result.verdict == ("identical" if microbatches == 1 else "rounding"), result
    assert 0 < result.sensitivity().any_error["a"] < 1e-3


def mean_over_tokens(model, batch):
    counted = batch[:, :8] > batch[:, 8:9]
    return model(batch)[counted].square().mean()


def contrastive(model, batch):
    return nn.functional.cross_entropy(model(batch) @ model(batch.flip(1)).T, torch.arange(len(batch)))


@pytest.mark.parametrize(
    ("loss", "signature"),
    [
        (mean_over_tokens, "loss weight"),
        (lambda model, batch: model(batch).square().sum(), "loss weight"),
        (contrastive, "batch split"),
    ],
    ids=["tokens", "sum", "contrastive"],
)
def test_loss_weight_is_blamed_only_if_other_weights_would_mend_it(loss, signature):
    result = compare(BASE.replace(loss=loss), SPLIT.replace(loss=loss), 1, device="cpu")
    assert (where(result)[0], result.first.signature) == (0, signature), result


class LossInside(nn.Linear):
    def forward(self, batch):
        labels = torch.where(batch[:, 0] > 0, batch[:, 1:9].argmax(1), -100)
        return nn.functional.cross_entropy(super().forward(batch), labels)


def own_loss(model, batch):
    return model(batch)


def equal_weights(part):
    return 1


@pytest.mark.parametrize(("loss_weight", "blamed"), [("rows", own_loss), (equal_weights, equal_weights)])
def test_a_wrong_loss_weight_is_located_in_the_recipe_and_not_in_the_model(loss_weight, blamed):
    recipe = BASE.replace(model=lambda: LossInside(12, 8), loss=own_loss, loss_weight=loss_weight)
    result = compare(recipe, recipe.replace(microbatches=2), 1, device="cpu")
    assert result.first.signature == "loss weight", result
    site = result.locate()
    assert (site.part, site.module, site.line) == ("loss", None, blamed.__code__.co_firstlineno), site


@pytest.mark.parametrize("candidate", [SPLIT, BASE.replace(engine=FSDP2())], ids=["microbatches", "shards"])
def test_noise_is_not_blamed_on_a_split_or_a_shard_that_happens_to_be_there(candidate):
    result = compare(BASE, plant(candidate, "noisy-gradient", tensor="0.weight", size=0.01), 1, device="cpu")
    assert (*where(result), result.first.signature) == (0, "gradient", "0.weight", "unknown")


def test_optimizers_in_a_list_may_count_steps_in_numbers_and_in_tensors():
    recipe = Recipe(
        model=lambda: nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 4)),
        data=lambda step: torch.randint(9, (8,)),
        loss=lambda model, batch: model(batch).square().mean(),
        optimizer=lambda m: [torch.optim.SparseAdam(m[0].parameters()), torch.optim.AdamW(m[1].parameters())],
    )
    assert compare(recipe, recipe.replace(microbatches=2), 3, device="cpu").verdict == "rounding"


def test_what_only_one_side_tracks_leaves_identical_runs_inconclusive():
    recipe = mlp(width=8, rows=8)
    result = compare(recipe, recipe.replace(track=lambda model, optimizer: {"average": torch.ones(2)}), 2, device="cpu")
    assert result.verdict == "inconclusive" and "only one side tracks average" in result.reason


def test_a_counter_on_a_rank_that_holds_none_of_its_parameter_is_no_fault():
    reference = BASE.replace(optimizer=lambda model: torch.optim.Adagrad(model.parameters()))
    assert verdict_of(reference, reference.replace(engine=FSDP1(use_orig_params=True)), 2) == "rounding"


def test_a_counter_from_which_no_step_can_be_taken_is_still_a_finding():
    def spoil(run):
        run.state("0.weight", "step").fill_(-1)

    result = compare(BASE, hooked(BASE, after_step=spoil), 1, device="cpu")
    assert (result.first.step, result.first.tensor) == (0, "0.weight.step")
