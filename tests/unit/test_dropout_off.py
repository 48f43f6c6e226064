"""Dropout that is turned off gives the bits of a rate of 0, and leaves torch's functions as they are."""

import contextlib

import pytest
import torch
from helpers import needs_torchscript
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.bias import causal_lower_right

from paritylab._instrument.patches import Patches
from paritylab._instrument.taping.dropout import DropoutOff


@contextlib.contextmanager
def dropout_off():
    rates = []
    with Patches() as patches:
        DropoutOff(patches, lambda kind, rate, values: rates.append(rate))
        yield rates


VALUES = torch.randn(2, 2, 6, 8, generator=torch.Generator().manual_seed(0))
CALLS = {
    "dropout": lambda rate: F.dropout(VALUES, rate),
    "in place": lambda rate: F.dropout(VALUES.clone(), rate, inplace=True),
    "channels": lambda rate: F.dropout2d(VALUES, rate),
    "alpha": lambda rate: F.alpha_dropout(VALUES, rate, True),
    "torch.dropout": lambda rate: torch.dropout(VALUES, rate, True),
    "attention": lambda rate: F.scaled_dot_product_attention(VALUES, VALUES, VALUES, dropout_p=rate, scale=0.3),
    "CausalBias": lambda rate: F.scaled_dot_product_attention(
        VALUES[:, :, 2:], VALUES, VALUES, causal_lower_right(4, 6), rate
    ),
    "a layer": lambda rate: nn.TransformerEncoderLayer(8, 2, 16, rate)(VALUES[0]),
}


@pytest.mark.parametrize("call", CALLS)
def test_it_equals_a_rate_of_0_and_draws_nothing(call):
    torch.manual_seed(3)
    expected = CALLS[call](0.0), torch.rand(1)
    torch.manual_seed(3)
    with dropout_off() as rates:
        seen = CALLS[call](0.4), torch.rand(1)
        assert torch.initial_seed() == 3 and set(rates) == {0.4}
    assert all(map(torch.equal, seen, expected)) and not torch.equal(CALLS[call](0.4), expected[0])


@needs_torchscript
def test_torchscript_has_it_off_also_once_it_has_optimised_the_graph():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(0.5), nn.Tanh())
    (expected,) = torch.autograd.grad(model.eval()(VALUES).sum(), model[0].weight)
    scripted = torch.jit.script(model.train())
    with dropout_off():
        for _ in range(4):
            torch.testing.assert_close(torch.autograd.grad(scripted(VALUES).sum(), model[0].weight)[0], expected)


def test_no_function_is_replaced():
    """Context parallelism finds attention by its name, and CausalBias by its identity."""
    before = dict(vars(F))
    with dropout_off():
        assert vars(F) == before
