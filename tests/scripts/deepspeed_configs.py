"""Comparisons under DeepSpeed configurations, in one torchrun job so that the library is imported only once."""

import json
import os
import sys
from pathlib import Path

import torch

from paritylab import Hooks, Resume, compare
from paritylab.engines import DeepSpeed
from paritylab.examples import mlp, plant

AUTO = {
    "fp16": {"enabled": "auto", "initial_scale_power": 10},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"},
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
}
STAGE_2 = {"zero_optimization": {"stage": 2}}
REFERENCE = mlp(width=16, rows=12).replace(clip_norm=0.2, microbatches=2)


def under(config, **changes):
    return REFERENCE.replace(engine=DeepSpeed(config=config), **changes)


def pairs(folder):
    (file := folder / f"auto{os.environ['RANK']}.json").write_text(json.dumps(AUTO))
    yield "auto", REFERENCE, under(file)
    yield "bf16", REFERENCE, under({"bf16": {"enabled": True}, "zero_optimization": {"stage": 1}})

    fp16 = REFERENCE.replace(engine=DeepSpeed(), precision="fp16")
    yield "fp16 fault", REFERENCE, plant(fp16, "scaled-gradient", tensor="fc2.weight", step=2)

    def note_scale(run):
        if not (path := folder / f"scale{run.step}").exists():  # the upcast run comes second, and never overflows
            path.write_text(str(run.wrapper.optimizer.cur_scale))

    too_high = {"fp16": {"enabled": True, "initial_scale_power": 19, "hysteresis": 1}}
    overflowing = under(too_high | STAGE_2, hooks=Hooks(after_step=note_scale))
    yield "fp16 overflow", REFERENCE, overflowing

    other_rate = {"optimizer": {"type": "AdamW", "params": {"lr": 1e-3}}}
    yield "own optimizer", REFERENCE, under(other_rate)

    warmup = {"warmup_min_lr": "auto", "warmup_max_lr": "auto", "warmup_num_steps": 4, "warmup_type": "linear"}
    warmed = REFERENCE.replace(scheduler=lambda o: torch.optim.lr_scheduler.LambdaLR(o, lambda n: max(n - 1, 0) / 4))
    schedule = {"scheduler": {"type": "WarmupLR", "params": warmup}, "zero_optimization": {"stage": 1}}
    yield "own scheduler", warmed, under(schedule, resume=Resume(at=2))


def main(folder):
    results = {}
    for name, reference, candidate in pairs(folder):
        result = compare(reference, candidate, 4, device="cpu")
        first = result.first and [result.first.step, result.first.phase, result.first.tensor, result.first.ratio]
        results[name] = {"verdict": result.verdict, "first": first, "text": str(result)}
    if os.environ["RANK"] == "0":
        (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
