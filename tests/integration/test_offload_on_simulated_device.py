"""Offload between the host and a SIMULATED device, which catches tensors on the wrong one and no more."""

import contextlib
from dataclasses import dataclass

import simulated_device
import torch

from paritylab import Hooks, Resume, compare
from paritylab._core.patching import patched
from paritylab.engines import FSDP2, FairScaleOffload, stand_in
from paritylab.engines.fairscale_import import fairscale_module
from paritylab.examples import convnet, mlp


def test_fsdp2_resumes_with_buffers_on_the_device_and_keeps_the_loss_scale_beside_the_gradients():
    def look(run):
        assert run.scaler._scale.is_cpu and run.gradient("head.weight").is_cpu
        assert not run.model.block1.norm.running_mean.is_cpu

    engine = FSDP2(world_size=1, offload=True)
    reference = convnet(width=2, rows=4, size=4).replace(engine=engine, precision="fp16")
    with simulated_device.running():
        result = compare(reference, reference.replace(resume=Resume(at=1), hooks=Hooks(after_backward=look)), 2)
    assert (result.verdict, result.environment["device"]) == ("identical", "sim"), result


@dataclass(frozen=True, kw_only=True)
class _OffloadWithoutStreams(FairScaleOffload):
    @contextlib.contextmanager
    def environment(self, device):
        library = fairscale_module("experimental.nn.offload")
        with patched(library, "torch", stand_in._Torch()), patched(torch.Tensor, "cuda", lambda x: x.to(device)):
            yield


def test_fairscale_offload_resumes_though_a_slice_stays_on_the_device():
    reference = mlp(width=8, rows=4)
    with simulated_device.running():
        result = compare(reference, reference.replace(engine=_OffloadWithoutStreams(), resume=Resume(at=1)), 2)
    assert result.verdict == "identical" and result.environment["device"] == "sim", result
