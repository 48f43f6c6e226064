"""The table of functions that are replaced inside a user's job."""

import importlib

import pytest
import torch
from helpers import installed

from paritylab import ParityError
from paritylab._instrument.patches import Patch, Patches


@pytest.mark.parametrize("patch", Patch, ids=lambda patch: patch.name)
def test_each_patch_has_a_reason_and_its_targets_exist(patch):
    assert " " in patch.reason and patch.targets
    for target in patch.targets:
        module = target.removeprefix("?").partition(":")[0]
        if installed(module.partition(".")[0]):
            importlib.import_module(module)
            found = getattr(*next(patch.resolve(target)))
            assert callable(found) or hasattr(found, "__set__")


def test_a_patch_passes_its_call_through_and_is_undone():
    original, seen = torch.initial_seed, []
    with Patches() as patches:
        patches.before(Patch.INITIAL_SEED, lambda: seen.append("called"))
        assert (torch.initial_seed(), seen) == (original(), ["called"])
    assert torch.initial_seed is original


def test_a_notice_gets_keyword_arguments():
    seen, parameter = [], torch.nn.Parameter(torch.ones(2))
    parameter.grad = torch.ones(2)
    with Patches() as patches:
        patches.before(Patch.CLIP, lambda *args, **kwargs: seen.append(kwargs))
        torch.nn.utils.clip_grad_value_([parameter], clip_value=0.5)
    assert seen == [{"clip_value": 0.5}] and parameter.grad.tolist() == [0.5, 0.5]


def test_a_target_that_has_gone_missing_is_an_error(monkeypatch):
    monkeypatch.delattr(torch.nn.utils, "clip_grad_value_")
    with Patches() as patches, pytest.raises(ParityError, match=r"torch\.nn\.utils has no clip_grad_value_"):
        patches.before(Patch.CLIP, print)
