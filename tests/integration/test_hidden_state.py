"""Whatever the anchor copies has been compared, and whatever trains is compared or named."""

import collections
import copy
import dataclasses

import pytest
import torch
from helpers import hooked, where
from torch import nn
from torch.optim import SGD, Adam

from paritylab import Recipe, Resume, compare
from paritylab.engines import DDP
from paritylab.examples import plant


def recipe_of(model, shape=(8, 6), **fields):
    plain = {
        "data": lambda step: torch.randn(shape),
        "loss": lambda model, batch: (model(batch) - batch[..., :1].sin()).square().mean(),
        "optimizer": lambda model: Adam([p for p in model.parameters() if p.requires_grad], lr=0.01),
    }
    return Recipe(model=model, **plain | fields)


def small():
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 4))


class Mixer(nn.Module):
    """Its mask and its table of positions are plain attributes."""

    def __init__(self, window=2, period=3.0):
        super().__init__()
        self.embed, self.head = nn.Linear(6, 12), nn.Linear(12, 4)
        places = torch.arange(5)
        self.mask = torch.zeros(5, 5).masked_fill((places[:, None] - places).abs() > window, -torch.inf)
        self.table = (places[:, None] * torch.arange(12) / period).cos()

    def forward(self, x):
        x = self.embed(x) + self.table
        return self.head((x @ x.mT / 12 + self.mask).softmax(-1) @ x)


MIXER = recipe_of(Mixer, (8, 5, 6))


def test_equal_attributes_are_clean_though_they_hold_infinities():
    result = compare(MIXER, MIXER.replace(microbatches=2), 2, device="cpu")
    assert (result.verdict, result.not_checked) == ("rounding", []), result


@pytest.mark.parametrize("drift", [True, False])
@pytest.mark.parametrize(("change", "attribute"), [({"window": 4}, "mask"), ({"period": 3.01}, "table")])
def test_another_mask_or_table_in_a_plain_attribute_is_found_and_named(change, attribute, drift, recwarn):
    result = compare(MIXER, MIXER.replace(model=lambda: Mixer(**change)), 2, device="cpu", drift=drift)
    assert where(result)[:2] == (0, "forward")
    assert attribute in result.first.cause
    assert not recwarn.list


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_mask_that_is_lost_after_the_runs_have_parted_is_found(microbatches):
    def lose(run):
        if run.step == 1:
            run.model.mask.zero_()

    reordered = lambda model, batch: MIXER.loss(model, batch.flip(0))
    candidate = hooked(MIXER, after_step=lose).replace(loss=reordered, microbatches=microbatches)
    assert where(compare(MIXER, candidate, 3, device="cpu"))[0] == 2


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head, self.state = nn.LSTM(6, 8, batch_first=True), nn.Linear(8, 4), None

    def forward(self, x):
        output, state = self.lstm(x, self.state)
        self.state = tuple(part.detach() for part in state)
        return self.head(output)


LSTM = recipe_of(Remembering, (8, 3, 6))
OTHER_SUM = LSTM.replace(loss=lambda model, batch: LSTM.loss(model, batch) * 3 / 7 * (7 / 3))


def test_state_carried_as_a_tuple_is_clean_and_does_not_raise_the_floor():
    result = compare(LSTM, OTHER_SUM, 3, device="cpu")
    assert result.verdict == "rounding", result
    assert result.sensitivity().any_error.max() < 1e-4


def test_slight_noise_is_found_although_shuffled_rows_would_meet_the_wrong_state():
    candidate = plant(OTHER_SUM, "noisy-gradient", tensor="lstm.weight_hh_l0", step=2, size=1e-3)
    assert where(compare(LSTM, candidate, 3, device="cpu")) == (2, "gradient", "lstm.weight_hh_l0")


def test_a_carried_cell_that_is_dropped_is_found_at_the_next_step():
    def forget(run):
        if run.step == 1:
            run.model.state = run.model.state[0], torch.zeros_like(run.model.state[1])

    result = compare(LSTM, hooked(OTHER_SUM, after_step=forget), 3, device="cpu")
    assert where(result) == (2, "forward", "(model)")
    assert "hands lstm an input that differs" in result.first.cause and "state.1" in result.first.cause


Carried = collections.namedtuple("Carried", "mean")


@dataclasses.dataclass
class Cache:
    mean: torch.Tensor


def carrying(pack, unpack):
    """A reference that keeps its last mean output in a container, and a candidate with noise from step 2."""

    def model():
        layers = small()
        layers.carried = pack(torch.zeros(4))
        return layers

    def loss(model, batch):
        output = model(batch) + unpack(model.carried)
        model.carried = pack(output.detach().mean(0))
        return output.square().mean()

    reference = recipe_of(model, loss=loss)
    candidate = reference.replace(loss=lambda model, batch: loss(model, batch) * 3 / 7 * (7 / 3))
    return compare(reference, plant(candidate, "noisy-gradient", step=2, size=0.01), 3, device="cpu")


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (Carried, lambda carried: carried.mean),
        (Cache, lambda carried: carried.mean),
        (lambda mean: collections.deque([mean], 1), lambda carried: carried[0]),
    ],
    ids=["namedtuple", "dataclass", "deque"],
)
def test_state_carried_in_other_containers_is_anchored(pack, unpack):
    assert where(carrying(pack, unpack)) == (2, "gradient", "2.weight")


def test_state_carried_in_an_array_is_anchored_or_given_as_the_reason():
    result = carrying(lambda mean: mean.numpy(), torch.from_numpy)
    assert "did not repeat" in result.reason or where(result) == (2, "gradient", "2.weight"), result


def test_the_free_run_is_a_witness_to_state_that_the_anchor_cannot_copy():
    def warming_up(growth):
        batches_seen = set()

        def loss(model, batch):
            batches_seen.add(float(batch.max()))
            return model(batch).square().mean() * (1 + growth * (len(batches_seen) - 1))

        return recipe_of(small, loss=loss)

    assert where(compare(warming_up(0.5), warming_up(0.0), 3, device="cpu"))[0] == 1


def test_a_loss_that_counts_its_calls_is_not_taken_for_rounding():
    def counting(growth):
        calls = []

        def loss(model, batch):
            calls.append(None)
            return model(batch).square().mean() * (1 + growth * (len(calls) - 1))

        return recipe_of(small, loss=loss)

    assert compare(counting(0.5), counting(0.5), 3, device="cpu").verdict == "identical"
    result = compare(counting(0.5), counting(0.0), 3, device="cpu")
    assert result.verdict == "diverged" or "did not repeat" in result.reason, result


def test_an_embedding_that_renormalises_its_own_rows():
    def recipe(max_norm):
        return recipe_of(
            lambda: nn.Sequential(nn.Embedding(10, 6, max_norm=max_norm), nn.Linear(6, 4)),
            data=lambda step: torch.randint(10, (8,)),
            loss=lambda model, batch: nn.functional.cross_entropy(model(batch), batch % 4),
        )

    healthy = compare(recipe(1.0), recipe(1.0).replace(microbatches=2), 3, device="cpu")
    assert healthy.verdict == "rounding", healthy
    assert where(compare(recipe(1.0), recipe(1.1), 2, device="cpu")) == (0, "forward", "0")


class WithMomentum(nn.Module):
    def __init__(self, keep=0.9, edits_last=False):
        super().__init__()
        self.query, self.key, self.keep, self.edits_last = small(), small().requires_grad_(False), [keep], edits_last

    def follow(self):
        for key, query in zip(self.key.parameters(), self.query.parameters()):
            key.data = key.data * self.keep[0] + query.data * (1 - self.keep[0])

    def forward(self, x):
        if not self.edits_last:
            self.follow()
        output = self.query(x) - self.key(x.flip(1))
        if self.edits_last:
            self.follow()
        return output


@pytest.mark.parametrize("drift", [True, False])
def test_a_momentum_encoder_that_the_forward_pass_edits_through_data(drift):
    reference = recipe_of(WithMomentum)
    candidate = reference.replace(loss=lambda model, batch: reference.loss(model, batch.flip(0)))
    healthy = compare(reference, candidate, 3, device="cpu", drift=drift)
    assert healthy.verdict == "rounding", healthy
    reference, candidate = (recipe_of(lambda keep=keep: WithMomentum(keep, edits_last=True)) for keep in (0.9, 0.8))
    step, phase, tensor = where(compare(reference, candidate, 2, device="cpu", drift=drift))
    assert (step, phase, tensor[:4]) == (0, "parameter", "key.")


def averaging(decay, tracked):
    averages = {}

    def average(run):
        for name, parameter in run.model.named_parameters():
            averages.setdefault(name, torch.zeros_like(parameter)).lerp_(parameter.detach(), 1 - decay)

    track = (lambda model, optimizer: {f"ema.{name}": each for name, each in averages.items()}) if tracked else None
    return hooked(recipe_of(small, track=track), after_step=average)


def test_an_average_outside_the_model_is_named_unless_it_is_tracked():
    result = compare(averaging(0.9, False), averaging(0.8, False), 2, device="cpu")
    assert result.verdict == "identical"
    assert any("`averages`" in line and "track=" in line for line in result.not_checked)


@pytest.mark.parametrize("drift", [True, False])
def test_a_tracked_average_is_judged(drift):
    reference = averaging(0.9, True)
    healthy = compare(reference, averaging(0.9, True).replace(microbatches=2), 3, device="cpu", drift=drift)
    assert (healthy.verdict, healthy.not_checked) == ("rounding", []), healthy
    faulty = compare(reference, averaging(0.8, True), 2, device="cpu", drift=drift)
    assert where(faulty) == (0, "tracked", "ema.0.weight")


def test_a_tracked_average_that_a_resume_loses_is_found():
    def start(run):
        run.model.__dict__["ema"] = copy.deepcopy(run.model)

    def average(run):
        for ours, theirs in zip(run.model.ema.parameters(), run.model.parameters()):
            ours.data.lerp_(theirs.data, 0.1)

    reference = hooked(recipe_of(small), after_wrap=start, after_step=average).replace(
        track=lambda model, optimizer: dict(model.ema.named_parameters(prefix="ema"))
    )
    assert where(compare(reference, reference.replace(resume=Resume(at=2)), 3)) == (2, "tracked", "ema.0.weight")


def test_a_second_optimizer_in_a_hook_is_never_clean():
    critic = nn.Linear(4, 1)
    optimizer = SGD(critic.parameters(), lr=0.1)

    def train_the_critic(run):
        optimizer.zero_grad()
        critic(torch.ones(4)).square().sum().backward()
        optimizer.step()

    recipe = hooked(recipe_of(small), after_step=train_the_critic)
    result = compare(recipe, recipe, 2, device="cpu")
    assert result.verdict == "inconclusive" and "SGD" in result.reason and "in a list" in result.reason


def test_gradients_that_pile_up_outside_the_optimizer_leave_a_run_clean_and_sharp():
    reference = recipe_of(small, optimizer=lambda model: Adam(model[2].parameters(), lr=0.01))
    result = compare(reference, reference.replace(microbatches=2), 4, device="cpu")
    assert result.verdict == "rounding", result
    assert result.sensitivity().any_error.max() < 1e-3


class Centring(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = small()
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, x):
        output = self.body(x)
        self.centre.lerp_(output.detach().mean(0), 0.1)
        return output


def test_state_that_each_rank_updates_from_its_own_rows_gets_that_cause():
    reference = recipe_of(Centring)
    result = compare(reference, reference.replace(engine=DDP()), 2, device="cpu")
    assert where(result) == (0, "buffer", "centre")
    assert "its own rows" in result.first.cause
