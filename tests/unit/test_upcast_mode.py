"""What the upcast mode does to single operators."""

import copy
import pickle

import pytest
import torch
from helpers import needs_torchscript
from torch import nn

from paritylab._core.upcast import Upcast
from paritylab._instrument.patches import Patches
from paritylab._instrument.upcast.mode import UpcastMode
from paritylab._instrument.upcast.switches import WideSwitches

THIRD = torch.full((4, 4), 1 / 3)


@pytest.fixture
def fp32():
    mode = UpcastMode(Upcast("fp32", "bf16"))
    with Patches() as patches:
        WideSwitches(patches, lambda: mode)
        with mode:
            yield mode


def test_no_way_of_asking_for_a_half_format_rounds(fp32):
    with torch.autocast("cpu", torch.bfloat16):
        product, is_on = THIRD @ torch.eye(4), torch.is_autocast_enabled("cpu")
    made = torch.tensor(1 / 3, dtype=torch.bfloat16), torch.full((), 1 / 3, dtype=torch.float16)
    for values in (THIRD.bfloat16(), THIRD.to(torch.half), product, *made):
        assert values.dtype == torch.float32 and (values == THIRD).all()
    assert is_on and nn.Linear(2, 2).bfloat16().weight.dtype == torch.float32
    assert {line.file for line in fp32.half_casts} == {__file__}


def test_bytes_from_a_file_keep_their_meaning_and_writes_to_them_are_not_lost(fp32):
    read = torch.tensor([0x3F80, 0x4000], dtype=torch.int16).view(torch.bfloat16)
    read.add_(1)
    assert read.dtype == torch.bfloat16 and (read / 3).tolist() == (torch.tensor([2.0, 3.0]) / 3).tolist()
    (module := nn.Module()).weight = nn.Parameter(read)
    assert module.weight.dtype == torch.float32


@pytest.mark.parametrize(("dtype", "upcast"), [(torch.bfloat16, ("fp32", "bf16")), (torch.float32, ("fp64", None))])
def test_tensors_that_are_rebuilt_from_a_storage_keep_their_values(dtype, upcast, tmp_path):
    saved = torch.randn(3, 5).to(dtype)
    torch.save(saved, tmp_path / "zip")
    torch.save(saved, tmp_path / "legacy", _use_new_zipfile_serialization=False)
    mode = UpcastMode(Upcast(*upcast))
    with Patches() as patches:
        WideSwitches(patches, lambda: mode)
        with mode:
            rebuilt = [torch.load(tmp_path / name, weights_only=name == "zip") for name in ("zip", "legacy")]
            rebuilt += [torch.load(tmp_path / "zip", mmap=True), pickle.loads(pickle.dumps(saved))]
            rebuilt += [copy.deepcopy(saved), saved.new(saved.untyped_storage()).view(3, 5)]  # as a collate_fn does
    assert [each.tolist() for each in rebuilt] == [saved.tolist()] * 6


def test_device_contexts_still_know_the_factories(fp32):
    with torch.device("meta"):
        assert torch.tensor(1.0).is_meta


@needs_torchscript
def test_torchscript_still_knows_the_factories(fp32):
    def two():
        return torch.tensor(2.0)

    with pytest.warns(DeprecationWarning):
        scripted = torch.jit.script(two)
    assert scripted() == 2


def test_fp64_draws_the_numbers_of_fp32_and_leaves_half_casts_in_place():
    def drawn():
        torch.manual_seed(0)
        return torch.cat([torch.randn(20), torch.ones(20).float().uniform_(), torch.rand_like(THIRD).flatten()])

    expected = drawn()
    with UpcastMode(Upcast("fp64", None)):
        seen, cast = drawn(), THIRD.double().bfloat16().float()
    assert seen.dtype == cast.dtype == torch.float64 and torch.equal(seen, expected.double())
    assert torch.equal(cast, THIRD.bfloat16().double())


def test_a_grouped_product_and_its_gradients_run_in_fp64():
    def run():
        rows, matrices = (torch.randn(*shape, generator=torch.manual_seed(0)) for shape in ((8, 4), (2, 4, 8)))
        inputs = rows.float().requires_grad_(), matrices.float().requires_grad_()
        output = nn.functional.grouped_mm(*inputs, offs=torch.tensor([4, 8], dtype=torch.int32))
        return output, *torch.autograd.grad(output.square().sum(), inputs)

    expected = run()
    with UpcastMode(Upcast("fp64", None)) as mode:
        seen = run()
    assert not mode.obstacles and seen[0].dtype == torch.float64
    torch.testing.assert_close([each.float() for each in seen], list(expected))


def test_an_error_that_no_format_avoids_reaches_the_caller(fp32):
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        THIRD @ torch.ones(3, 3)
    assert not fp32.obstacles


def test_a_gradient_dtype_that_is_asked_for_is_widened(fp32):
    weight = torch.ones(2, requires_grad=True)
    weight.grad_dtype = torch.bfloat16
    weight.square().sum().backward()
    assert weight.grad_dtype == weight.grad.dtype == torch.float32
