import pytest

from paritylab._core.keys import LOSS, Key, Kind, parsed_key
from paritylab._result.finding import PHASES


@pytest.mark.parametrize(
    ("key", "shown"),
    [
        (LOSS, ("loss", "loss")),
        (Key(Kind.START, "a.weight"), ("init", "a.weight")),
        (Key(Kind.GRADIENT, "a.weight"), ("gradient", "a.weight")),
        (Key(Kind.GRADIENT, "clipped"), ("gradient", "clipped")),
        (Key(Kind.CLIPPED, "a.weight"), ("gradient", "a.weight.clipped")),
        (Key(Kind.OPTIMIZER, "a.weight", "exp_avg"), ("optimizer", "a.weight.exp_avg")),
        (Key(Kind.PARAMETER, "a.clipped"), ("parameter", "a.clipped")),
        (Key(Kind.BUFFER, "norm.step"), ("buffer", "norm.step")),
        (Key(Kind.TRACKED, "ema.a"), ("tracked", "ema.a")),
    ],
)
def test_a_stored_key_is_shown_and_read_back(key, shown):
    assert key.shown == shown and parsed_key(*shown) == key


def test_every_kind_has_a_place_in_the_order_of_findings():
    assert {kind.phase for kind in Kind} == set(PHASES)


def test_an_attribute_of_the_model_itself_has_no_leading_dot():
    assert [Key(Kind.ATTRIBUTE, name, "mask").label for name in ("", "block")] == ["mask", "block.mask"]


def test_a_name_does_not_decide_a_kind():
    assert Key(Kind.OPTIMIZER, "w", "step").is_counter
    assert not any(key.is_counter for key in (Key(Kind.OPTIMIZER, "step", "exp_avg"), Key(Kind.ATTRIBUTE, "w", "step")))
    assert Key(Kind.GRADIENT, "gate.clipped") != Key(Kind.CLIPPED, "gate")
    assert Key(Kind.OPTIMIZER, "w", "exp_avg").as_kind(Kind.GRADIENT) == Key(Kind.GRADIENT, "w")
