"""What one side does to torch's global state stays with that side."""

import contextlib

import pytest
import torch
from torch._inductor import config as inductor_config
from torch._subclasses import FakeTensorMode

from paritylab._core.determinism import deterministic_kernels
from paritylab._core.global_state import RandomStream, Switches, paired
from paritylab._core.precision import set_tf32

backends, matmul = torch.backends, torch.backends.cuda.matmul


@pytest.fixture(autouse=True)
def restored(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with Switches().applied():
        set_tf32(False)
        yield


def attribute(owner, name, value, read=None):
    return pytest.param(
        lambda: getattr(owner, read or name), lambda: setattr(owner, name, value), id=f"{read or name}={value}"
    )


def call(read, change, value):
    return pytest.param(read, lambda: change(value), id=change.__name__)


@pytest.mark.parametrize(
    ("read", "change"),
    [
        attribute(backends, "fp32_precision", "tf32"),
        attribute(backends.cudnn, "fp32_precision", "tf32"),
        attribute(backends.mkldnn, "fp32_precision", "bf16"),
        attribute(backends.mkldnn.conv, "fp32_precision", "bf16"),
        attribute(backends.mkldnn.rnn, "fp32_precision", "bf16"),
        attribute(matmul, "fp32_precision", "tf32"),
        attribute(matmul, "allow_tf32", True),
        attribute(backends.cudnn, "allow_tf32", True),
        attribute(matmul, "allow_fp16_reduced_precision_reduction", False),
        attribute(matmul, "allow_bf16_reduced_precision_reduction", False),
        attribute(
            matmul,
            "allow_bf16_reduced_precision_reduction",
            (False, False),
            read="allow_bf16_reduced_precision_reduction_split_k",
        ),
        attribute(matmul, "allow_fp16_accumulation", True),
        attribute(backends.cudnn, "deterministic", True),
        attribute(backends.mkldnn, "deterministic", True),
        attribute(inductor_config, "emulate_precision_casts", True),
        call(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"),
        call(torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True),
        call(
            backends.cuda.fp16_bf16_reduction_math_sdp_allowed, backends.cuda.allow_fp16_bf16_reduction_math_sdp, True
        ),
        call(backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled, False),
        call(lambda: bool(torch.tensor(1e-30) * 1e-10), torch.set_flush_denormal, True),
        call(torch.get_default_device, torch.set_default_device, "meta"),
    ],
)
def test_a_switch_stays_with_the_side_that_set_it(read, change):
    reference, candidate, before = Switches(), Switches(), read()
    with candidate.applied():
        change()
        changed = read()
    assert changed != before == read()
    with reference.applied():
        assert read() == before
    with candidate.applied():
        assert read() == changed


def test_a_level_that_inherits_its_precision_goes_on_inheriting():
    side = Switches()
    for precision in ("tf32", "ieee", "tf32"):
        with side.applied():
            backends.fp32_precision = precision
            assert matmul.fp32_precision == backends.cudnn.conv.fp32_precision == precision
        assert matmul.fp32_precision == backends.cudnn.conv.fp32_precision == "none"


@contextlib.contextmanager
def stand_in_for_cuda_attention(modes):
    """CPU kernels for an operator that only CUDA has. The backward pass notes the mode in which it was called."""

    def forward(query, key, value, *args, **kwargs):
        return query + key + value, *(torch.zeros(()) for _ in range(3))

    def backward(gradient, *args, **kwargs):
        modes.append(torch.get_deterministic_debug_mode())
        return gradient, gradient, gradient, None

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_efficient_attention", forward, "CPU")
        library.impl("_scaled_dot_product_efficient_attention_backward", backward, "CPU")
        yield


def test_attention_is_strictly_deterministic_while_other_operators_only_warn():
    modes, query = [], torch.ones(1, 1, 2, 2, requires_grad=True)
    attend = lambda: torch.ops.aten._scaled_dot_product_efficient_attention(query, query, query, None, True)[0]
    with stand_in_for_cuda_attention(modes), deterministic_kernels():
        attend().sum().backward()
        assert not backends.cuda.cudnn_sdp_enabled()
        with pytest.warns(UserWarning, match="does not have a deterministic implementation"):
            torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
        torch.use_deterministic_algorithms(False)
        attend().sum().backward()
    assert modes == [2, 0]
    assert query.grad.eq(6).all()


def test_a_stream_holds_the_generators_of_both_devices(monkeypatch):
    """With CPU generators standing in for those of four GPUs."""
    generators = [torch.Generator().manual_seed(index) for index in range(4)]
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: generators[device.index].get_state())
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: generators[device.index].set_state(state))
    gpus = [torch.device("cuda", index) for index in range(4)]
    draw = lambda *indices: [torch.rand((), generator=generators[index]) for index in indices]
    with paired(gpus[0], gpus[1]):
        stream, second = RandomStream.current(gpus[0]), draw(1)
        assert RandomStream.current(gpus[0]) != stream
        drawn = draw(0) + second
        stream.install(gpus[0])
        assert draw(0, 1) == drawn
    with paired(gpus[2], gpus[3]):
        stream.install(gpus[2])
        assert draw(2, 3) == drawn


def test_the_compiler_can_still_trace_attention():
    with deterministic_kernels(), FakeTensorMode():
        query = torch.ones(1, 1, 8, 8, requires_grad=True)
        torch.ops.aten._scaled_dot_product_efficient_attention(query, query, query, None, True)[0].sum().backward()
    assert query.grad.shape == query.shape
