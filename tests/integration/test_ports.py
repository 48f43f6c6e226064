"""`convert` and `same_start`: a candidate with other names, layouts and starting weights."""

import pytest
import torch
from helpers import where
from torch import nn
from torch.nn.functional import cross_entropy, silu

from paritylab import Recipe, RunError, compare
from paritylab.engines import FSDP2
from paritylab.examples import mlp, plant

WORDS, PADDED, WIDTH = 11, 16, 6


class Original(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.gate, self.up = nn.Linear(WIDTH, 10, bias=False), nn.Linear(WIDTH, 10, bias=False)
        self.down, self.mix = nn.Linear(10, WIDTH), nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, words):
        x = self.embed(words)
        scale, shift = self.mix(self.down(silu(self.gate(x)) * self.up(x))).chunk(2, -1)
        return self.head(x * scale + shift)


class Port(nn.Module):
    """`table` is padded and serves twice, `gate_up` is fused, `down` is transposed, and `mix` is split in two."""

    def __init__(self, activation=silu):
        super().__init__()
        self.table, self.gate_up = nn.Embedding(PADDED, WIDTH), nn.Linear(WIDTH, 20, bias=False)
        self.kernel, self.offset = nn.Parameter(torch.randn(10, WIDTH) / 3), nn.Parameter(torch.zeros(WIDTH))
        self.scale, self.shift = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.activation = activation

    def forward(self, words):
        x = self.table(words)
        gate, up = self.gate_up(x).chunk(2, -1)
        hidden = (self.activation(gate) * up) @ self.kernel + self.offset
        return ((x * self.scale(hidden) + self.shift(hidden)) @ self.table.weight.T)[:, :WORDS]


def to_original(tensors):
    gate, up = tensors["gate_up.weight"].chunk(2)
    return {
        "embed.weight": tensors["table.weight"][:WORDS],
        "head.weight": tensors["table.weight"][:WORDS],
        "gate.weight": gate,
        "up.weight": up,
        "down.weight": tensors["kernel"].T,
        "down.bias": tensors["offset"],
        "mix.weight": torch.cat([tensors["scale.weight"], tensors["shift.weight"]]),
    }


ORIGINAL = Recipe(
    model=Original,
    data=lambda step: torch.randint(WORDS, (12,)),
    loss=lambda model, batch: cross_entropy(model(batch), (batch * 3 + 1) % WORDS),
    optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=0.01),
    clip_norm=0.5,
)
PORT = ORIGINAL.replace(model=Port)


def ported(candidate, steps=3, convert=to_original, **settings):
    return compare(ORIGINAL, candidate, steps, device="cpu", convert=convert, **{"same_start": True} | settings)


@pytest.mark.parametrize(
    ("candidate", "drift"),
    [(PORT, True), (PORT, False), (PORT.replace(engine=FSDP2()), True)],
    ids=["plain", "without drift", "FSDP2"],
)
def test_a_healthy_port_is_clean_by_anchored_steps(candidate, drift):
    result = ported(candidate, drift=drift)
    assert (result.verdict, result.anchored) == ("rounding", True), result
    assert {"up.weight", "down.weight.exp_avg", "mix.weight.clipped"} <= set(result.table.tensor)
    assert result.sensitivity().any_error.max() < 1e-3
    assert result.not_checked == ["The padding or other elements of table.weight that `convert` leaves out."]


@pytest.mark.parametrize(
    ("planted", "found", "named"),
    [
        ("kernel", "down.weight", "kernel"),
        ("table.weight", "embed.weight", "table.weight"),
        ("shift.weight", "mix.weight", "scale.weight and shift.weight"),
    ],
)
def test_a_finding_gives_both_names(planted, found, named):
    result = ported(plant(PORT, "scaled-gradient", tensor=planted, step=1, size=1.01), 2)
    assert (*where(result), result.first.candidate_tensor) == (1, "gradient", found, named)
    assert found in result.summary and named in result.summary


def test_a_wrong_update_of_a_fused_weight_is_found_under_fsdp2():
    result = ported(plant(PORT.replace(engine=FSDP2()), "extra-decay", tensor="gate_up.weight", step=1), 2)
    assert (*where(result), result.first.candidate_tensor) == (1, "parameter", "gate.weight", "gate_up.weight")


def test_a_port_with_other_maths_is_found():
    assert where(ported(PORT.replace(model=lambda: Port(lambda x: x * (1.01 * x).sigmoid())), 1))[0] == 0


def test_a_converter_that_swaps_two_halves_is_found():
    def swapped(tensors):
        right = to_original(tensors)
        return right | {"gate.weight": right["up.weight"], "up.weight": right["gate.weight"]}

    assert where(ported(PORT, 1, swapped))[0] == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {"down.weight": t["kernel"].T * 0.3}, "changes the values of down.weight"),
        (lambda t: {"down.weight": t["kernel"].T * 2}, "changes the values of down.weight"),
        (lambda t: {"down.bias": t["offset"] + 1}, "changes the values of down.bias"),
        (lambda t: {"down.weight": t["absent"]}, r"`convert` failed with KeyError\('absent'\).* kernel"),
        (lambda t: {"down.weight": t["kernel"]}, r"down.weight is \[6, 10\] in the reference and \[10, 6\]"),
    ],
    ids=["scales", "doubles", "adds", "raises", "misshapes"],
)
def test_a_converter_that_cannot_serve_is_refused(change, message):
    with pytest.raises(RunError, match=message):
        ported(PORT, 1, lambda tensors: to_original(tensors) | change(tensors))


def test_a_parameter_that_the_converter_drops_leaves_the_verdict_open():
    def with_extra():
        model = Port()
        model.extra = nn.Parameter(torch.ones(3))
        return model

    result = ported(PORT.replace(model=with_extra), 1)
    assert result.verdict == "inconclusive" and "leaves out the parameters extra" in result.reason, result


def test_without_a_converter_the_message_shows_how_to_write_one():
    result = compare(ORIGINAL, PORT, 1, device="cpu")
    assert result.verdict == "diverged" and "`convert=`" in repr(result), result


def test_without_a_converter_other_shapes_are_refused_with_an_example():
    def transposed():
        model = Original()
        model.down.weight = nn.Parameter(model.down.weight.detach().T)
        return model

    with pytest.raises(RunError, match=r"convert=.*'down.weight': tensors\['down.weight'\]\.T"):
        compare(ORIGINAL, ORIGINAL.replace(model=transposed), 1, device="cpu")


def test_same_start_gives_the_reference_the_candidates_weights():
    reference = mlp(width=8, rows=8)
    candidate = reference.replace(model=lambda: (torch.rand(1), reference.model())[1])
    apart = compare(reference, candidate, 1, device="cpu")
    assert (*where(apart)[:2], apart.first.signature) == (0, "init", "different start")
    assert compare(reference, candidate, 2, device="cpu", same_start=True).verdict == "identical"
    faulty = plant(candidate, "scaled-gradient", tensor="fc2.weight", step=1, size=1.001)
    assert where(compare(reference, faulty, 2, device="cpu", same_start=True)) == (1, "gradient", "fc2.weight")


class SteepBackward(nn.Tanh):
    def forward(self, x):
        y = super().forward(x)
        return y + 0.05 * (x - x.detach())


def test_a_wrong_backward_pass_is_bracketed_but_blamed_on_no_module():
    def model(activation):
        return lambda: nn.Sequential(nn.Embedding(WORDS, 12), nn.Linear(12, 12), activation(), nn.Linear(12, WORDS))

    first = compare(*(ORIGINAL.replace(model=model(kind)) for kind in (nn.Tanh, SteepBackward)), 2, device="cpu").first
    assert (first.step, first.tensor[:2], first.module) == (0, "1.", None)
    assert "agrees at the output of 2, and is wrong at the output of 1" in first.cause


@pytest.mark.parametrize("persistent", [False, True])
def test_same_start_does_not_hide_another_table_of_constants(persistent):
    def with_base(base):
        def model():
            layers = Original()
            layers.down.register_buffer("frequencies", base ** -torch.arange(3.0), persistent=persistent)
            return layers

        return ORIGINAL.replace(model=model)

    result = compare(with_base(10), with_base(100), 1, device="cpu", same_start=True)
    if persistent:
        assert result.verdict == "identical" and "down.frequencies" in result.not_checked[0]
    else:
        assert where(result) == (0, "init", "down.frequencies")
