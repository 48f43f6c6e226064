"""What each of torch's own engines does, as the lines that a user would write."""

from dataclasses import dataclass, field
from typing import Any

from paritylab._codegen.layout import block, bracketed
from paritylab._codegen.program import Program
from paritylab._core import DTYPES
from paritylab.engines import DDP, FSDP1, FSDP2, Engine, Plain, TensorParallel, ZeRO

_FSDP, _PARALLEL = "torch.distributed.fsdp", "torch.distributed.tensor.parallel"
_WHOLE = '{0}.full_tensor() if hasattr({0}, "full_tensor") else {0}'


@dataclass
class Wrapping:
    lines: list[str] = field(default_factory=list)
    """The lines of Python that wrap `model`."""
    called: str = "model"
    whole: str = "{0}"
    """Gives the whole of a tensor that may be sharded."""
    reading: str = ""
    """The context in which tensors can be read."""
    optimizer: list[str] = field(default_factory=list)
    """The lines of Python that wrap `optimizer`."""
    clip: str = "torch.nn.utils.clip_grad_norm_(model.parameters(), {})"


def each_module(names: Any, statement: str) -> list[str]:
    """`statement` has a place for the module."""
    if len(names) < 2:
        return [statement.replace("{}", f"model.get_submodule({name!r})") for name in names]
    header = bracketed("for name in [", map(repr, names), "]")
    return [block(header, [statement.replace("{}", "model.get_submodule(name)")])]


def _changed(engine: Engine, *options: str) -> list[str]:
    return [f"{n}={getattr(engine, n)!r}" for n in options if getattr(engine, n) != getattr(type(engine), n)]


def _formats(engine: FSDP1 | FSDP2) -> str:
    return ", ".join(
        f"{name}={DTYPES[value]}" for name in ("param_dtype", "reduce_dtype") if (value := getattr(engine, name))
    )


def _mesh(engine: Engine, device: str) -> str:
    return f"mesh = dist.init_device_mesh({device!r}, ({engine.ranks},))"


def _ddp(program: Program, engine: DDP, device: str) -> Wrapping | None:
    if engine.reduce_dtype:
        return None
    options = "bucket_cap_mb", "broadcast_buffers", "find_unused_parameters", "gradient_as_bucket_view", "static_graph"
    made = bracketed("wrapped = torch.nn.parallel.DistributedDataParallel(", ["model", *_changed(engine, *options)])
    wrapping = Wrapping([made], "wrapped")
    if isinstance(engine, ZeRO):
        kind = program.imported("torch.distributed.optim", "ZeroRedundancyOptimizer")
        given = ["optimizer.param_groups", "type(optimizer)", *_changed(engine, "parameters_as_bucket_view")]
        wrapping.optimizer = [bracketed(f"optimizer = {kind}(", given)]
    return wrapping


def _fsdp2(program: Program, engine: FSDP2, device: str) -> Wrapping | None:
    if engine.plan or engine.replicas > 1 or engine.units is None:
        return None
    shard, shared = program.imported(_FSDP, "fully_shard"), ["mesh=mesh"]
    if formats := _formats(engine):
        shared.append(f"mp_policy={program.imported(_FSDP, 'MixedPrecisionPolicy')}({formats})")
    if engine.offload:
        shared.append(f"offload_policy={program.imported(_FSDP, 'CPUOffloadPolicy')}(pin_memory={device == 'cuda'})")
    of_unit = bracketed(f"{shard}(", ["{}", *shared, *_changed(engine, "reshard_after_forward")])
    lines = [_mesh(engine, device), *each_module(engine.units, of_unit), bracketed(f"{shard}(", ["model", *shared])]
    return Wrapping(lines, whole=_WHOLE)


def _fsdp1(program: Program, engine: FSDP1, device: str) -> Wrapping | None:
    if engine.offload or engine.units is None:
        return None
    kind, given = program.imported(_FSDP, "FullyShardedDataParallel"), ["model", *_changed(engine, "use_orig_params")]
    given.append("device_id=torch.device('cpu')" if device == "cpu" else "device_id=torch.cuda.current_device()")
    given.append("auto_wrap_policy=lambda module, recurse, **_: recurse or module in units")
    if engine.sharding_strategy != FSDP1.sharding_strategy:
        given.append(
            f"sharding_strategy={program.imported(_FSDP, 'ShardingStrategy')}.{engine.sharding_strategy.upper()}"
        )
    if formats := _formats(engine):
        given.append(f"mixed_precision={program.imported(_FSDP, 'MixedPrecision')}({formats})")
    units = bracketed("units = [", (f"model.get_submodule({name!r})" for name in engine.units), "]")
    return Wrapping(
        [units, bracketed(f"wrapped = {kind}(", given)],
        "wrapped",
        whole="None if {0} is None else {0}.clone()",
        reading=f"{kind}.summon_full_params(wrapped, with_grads={engine.use_orig_params})",
        clip="wrapped.clip_grad_norm_({})",
    )


def _tensor_parallel(program: Program, engine: Any, device: str) -> Wrapping | None:
    if not all(isinstance(style, str) for style in engine.plan.values()):
        return None
    styles = (
        f"{name!r}: {program.imported(_PARALLEL, f'{style.title()}Parallel')}()" for name, style in engine.plan.items()
    )
    split = bracketed(
        f"{program.imported(_PARALLEL, 'parallelize_module')}(", ["model", "mesh", bracketed("{", styles, "}")]
    )
    return Wrapping([_mesh(engine, device), split], whole=_WHOLE)


def wrapping_of(program: Program, engine: Engine, device: str) -> Wrapping | None:
    """None where it takes paritylab's own code. Modules must be given by name, not by pattern."""
    writers: dict[type, Any] = {DDP: _ddp, ZeRO: _ddp, FSDP1: _fsdp1, FSDP2: _fsdp2, TensorParallel: _tensor_parallel}
    if type(engine) in writers:
        return writers[type(engine)](program, engine, device)
    return Wrapping() if type(engine) is Plain else None
