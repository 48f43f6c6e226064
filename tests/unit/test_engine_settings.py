import json
from dataclasses import dataclass

import pytest
import torch

from paritylab import RecipeError
from paritylab.engines import DDP, FSDP2, DeepSpeed, Setup, deepspeed_config
from paritylab.examples import mlp
from paritylab.recipe import check_runnable, stand_ins

RECIPE = mlp()
PLAN = "fc1=colwise,fc2=rowwise"


def configuration(engine, **changes):
    recipe = RECIPE.replace(engine=engine, **changes)
    check_runnable(recipe, "cpu")
    fields = {name: getattr(recipe, name) for name in ("precision", "microbatches", "clip_norm")}
    setup = Setup(
        device=torch.device("cuda"),
        rank=0,
        world_size=2,
        make_optimizer=recipe.optimizer,
        scheduled=recipe.scheduler is not None,
        **fields,
    )
    return recipe.engine.configuration(setup, recipe.optimizer(recipe.model()))


def test_auto_values_come_from_the_recipe_and_the_rest_is_kept(tmp_path):
    given = {
        "optimizer": {"type": "SGD", "params": {"lr": "auto", "momentum": 0.5}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "overlap_comm": True},
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "wandb": {"enabled": True},
    }
    (path := tmp_path / "ds.json").write_text(json.dumps(given))
    engine = DeepSpeed(config=path)
    path.unlink()  # workers need no file
    config = configuration(engine, microbatches=3, clip_norm=0.5)
    assert config["optimizer"]["params"] == {"lr": 3e-3, "momentum": 0.5}
    assert config["scheduler"]["params"] == {"warmup_max_lr": 3e-3}
    assert config["zero_optimization"] == {"stage": 3, "overlap_comm": True}
    assert (config["gradient_accumulation_steps"], config["gradient_clipping"]) == (3, 0.5)
    assert "wandb" not in config


def test_options_override_the_config_and_its_silence_leaves_deepspeeds_defaults():
    assert configuration(DeepSpeed(config={"zero_optimization": {"stage": 3}}, stage=1))["zero_optimization"] == {
        "stage": 1
    }
    silent, without = configuration(DeepSpeed(config={})), configuration(DeepSpeed())
    assert "gradient_clipping" not in silent and silent["zero_optimization"] == {}
    assert without["gradient_clipping"] == 0 and without["zero_optimization"] == {"stage": 2}


@pytest.mark.parametrize(
    ("config", "precision", "compute", "reduce"),
    [
        ({"bf16": {"enabled": True}}, "fp32", "bf16", "bf16"),
        ({"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}, "bf16", "bf16", "bf16"),
        ({"bf16": {"enabled": "auto"}}, "fp32", None, None),
        (None, "bf16", None, None),
        (None, "fp16", "fp16", "fp16"),
        ({"communication_data_type": "bf16"}, "fp32", None, "bf16"),
    ],
)
def test_formats_are_declared(config, precision, compute, reduce):
    recipe = RECIPE.replace(engine=DeepSpeed(config=config), precision="fp16").replace(precision=precision)
    engine = recipe.engine
    assert (engine.compute_format, engine.start_format, engine.reduce_format) == (compute, compute, reduce)
    assert any("fp16 hardware" in label for label in stand_ins(recipe, "cpu")) == (compute == "fp16")


@pytest.mark.parametrize(
    ("config", "change", "message"),
    [
        ("no/such.json", {}, "reading it failed"),
        ("{broken", {}, "reading it failed"),
        (3, {}, "a dict or the path"),
        ({"fp16": True}, {}, "fp16 must be a JSON object"),
        ({"zero_optimization": {"stage": 4}}, {}, "must be 0, 1, 2 or 3"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, {}, "Set it to 'cpu'"),
        ({"gradient_clipping": 1.0}, {}, "Pass clip_norm=1.0"),
        ({"gradient_accumulation_steps": 4}, {}, "Pass microbatches=4"),
        ({"fp16": {"enabled": True}}, {"precision": "bf16"}, "enables fp16"),
        ({"fp16": {"enabled": False}}, {"precision": "fp16"}, "disables fp16"),
        ({"optimizer": {"type": "Lamb"}}, {}, "compile_ops=True"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}}}, {}, "warmup_num_steps"),
        ({"scheduler": {"type": "WarmupLR"}}, {"scheduler": lambda optimizer: None}, "both have a scheduler"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_with_the_remedy(config, change, message):
    with pytest.raises(RecipeError, match=message):
        configuration(DeepSpeed(config=config), **change)


def test_neighbouring_ranks_of_a_mesh_share_their_rows():
    engine = FSDP2(world_size=6, tensor_parallel=2, plan=PLAN)
    assert [engine.data_rank(rank) for rank in range(6)] == [0, 0, 1, 1, 2, 2]
    assert engine.reporting_ranks == (0, 2, 4)


@dataclass(frozen=True, kw_only=True)
class _AllGetTheFirstPart(DDP):
    def data_rank(self, rank):
        return 0


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        (lambda: FSDP2(world_size=4, tensor_parallel=3, plan=PLAN), "must divide"),
        (lambda: FSDP2(world_size=4, tensor_parallel=2), "needs a plan"),
        (lambda: FSDP2(world_size=4, tensor_parallel=2, plan=PLAN), "count more than once"),
        (_AllGetTheFirstPart, "every part from 0 to 1"),
    ],
)
def test_impossible_layouts_are_refused(engine, message):
    with pytest.raises(RecipeError, match=message):
        check_runnable(RECIPE.replace(engine=engine(), sync_batchnorm=True), "cpu")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_deepspeed_file_is_read_as_editors_save_it(encoding, tmp_path):
    (file := tmp_path / "config.json").write_text('{"note": "réglé", "zero_optimization": {"stage": 1}}', encoding)
    assert deepspeed_config.read(file)["note"] == "réglé"
