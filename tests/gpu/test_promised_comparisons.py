"""The comparisons that the README promises."""

import pytest
from helpers import hooked, needs, where

from paritylab import compare
from paritylab.engines import DDP, FSDP2, FairScaleShardedDDP
from paritylab.examples import distilgpt2, gpt, mlp, plant


@pytest.mark.parametrize("padded", [False, True])
def test_offloaded_fsdp2_has_the_bits_of_ddp_with_dropout_on(padded, device):
    reference = gpt(dropout=0.1, padded=padded).replace(engine=DDP(world_size=2))
    result = compare(reference, reference.replace(engine=FSDP2(world_size=2, offload=True)), 6, device=device)
    assert result.verdict == "identical" if device == "cpu" else result.ok, result


@pytest.mark.parametrize("padded", [False, True])
def test_offloaded_fsdp2_differs_from_plain_by_rounding(padded, device):
    reference = gpt(padded=padded, tied=padded)
    result = compare(reference, reference.replace(engine=FSDP2(world_size=2, offload=True)), 6, device=device)
    assert result.verdict == "rounding" if device == "cpu" else result.ok, result
    assert result.losses.candidate.iloc[-1] < result.losses.candidate.iloc[0]


def sharded_ddp(**options):
    needs("fairscale")
    return mlp().replace(engine=FairScaleShardedDDP(world_size=2, **options))


def test_sharded_ddp_stops_reducing_after_an_ordinary_zero_grad(device):
    result = compare(mlp(), sharded_ddp(), 4, device=device)
    assert where(result)[:2] == (1, "gradient")
    assert result.first.signature == "not reduced"
    assert result.steps == 4
    assert len(result.findings) == 1


@pytest.mark.parametrize("control", ["keep gradients", "the wrapper's zero_grad", "no buckets"])
def test_sharded_ddp_controls_are_clean(control, device):
    candidate = {
        "keep gradients": hooked(sharded_ddp(), zero_grad=lambda run: run.optimizer.zero_grad(set_to_none=False)),
        "the wrapper's zero_grad": hooked(sharded_ddp(), zero_grad=lambda run: run.wrapper.zero_grad()),
        "no buckets": sharded_ddp(reduce_buffer_size=0),
    }[control]
    assert compare(mlp(), candidate, 4, device=device).ok


def needs_pretrained(name):
    import huggingface_hub as hub

    if not isinstance(hub.try_to_load_from_cache(name, "model.safetensors"), str):
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"), timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
        except Exception as error:  # its type depends on the hub's HTTP library
            pytest.skip(f"{name} is neither cached nor reachable: {type(error).__name__}")


@pytest.mark.xdist_group("large")
def test_pretrained_distilgpt2_is_clean_and_a_doubled_gradient_is_named(device, tmp_path):
    needs("transformers")
    needs_pretrained("distilbert/distilgpt2")
    reference = distilgpt2(rows=2, context=16).replace(engine=DDP(world_size=2))
    candidate = reference.replace(engine=FSDP2(world_size=2, offload=True))
    steps = 1 if device == "cpu" else 5
    healthy = compare(reference, candidate, steps, device=device)
    assert healthy.ok, healthy
    healthy.to_html(tmp_path / "report.html")
    assert "transformer.h.2" in (tmp_path / "report.html").read_text()

    tensor = "transformer.h.2.mlp.c_fc.weight"
    faulty = plant(candidate, "scaled-gradient", tensor=tensor, step=steps)
    assert where(compare(reference, faulty, steps + 1, device=device)) == (steps, "gradient", tensor)
