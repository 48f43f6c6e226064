"""Drawing a trial from its label and a seed. paritylab has no part in it."""

import dataclasses
import inspect
import itertools
import random
from dataclasses import dataclass

import torch
from torch import Tensor

from drawn.architectures import ARCHITECTURES, blocks, loss
from drawn.causes import true_signatures
from drawn.faults import OperatorFault, StateFault
from drawn.identities import IDENTITIES
from drawn.mutations import ELEMENTWISE, KINDS, draw_mutation
from drawn.plain import PlainRun, attributes
from drawn.setups import OPTIMIZERS, RANKS, SHARDED, Setup
from drawn.sites import SiteFinder
from drawn.truth import COUNTS_FROM, HALF_ONLY_COUNTS_FROM, Truth, direct_size, is_finite, movements

STEPS = 4
"""Of a healthy pair. A fault begins at any of them."""
_BF16_SHARE, _DISTRIBUTED_SHARE, _DROPOUT_SHARE = 0.5, 0.25, 0.25
_ONE_RANK_SHARE, _HALF_ONLY_SHARE = 0.5, 0.2
"""Of the faults that could be on one rank, and of the operators' faults under autocast."""
_FAULT_KINDS = {"forward": 6, "backward": 6, "gradient": 2, "parameter": 2, "optimizer state": 2}
_FAULT_KINDS |= {"setting": 1, "buffer": 2, "tensor attribute": 2, "attribute": 1}
_REPLICATED = ("gradient", "parameter", "optimizer state")
_UNSUITED = {"Muon": ("FSDP1",), "Adafactor": SHARDED}
"""FSDP1's flattening changes what works on whole matrices, and torch's Adafactor fails on FSDP2's tensors."""
_DRAWS_PER_KIND, _MOST_DRAWS = 8, 200


@dataclass(frozen=True, kw_only=True)
class Trial:
    reference: Setup
    candidate: Setup
    changes: tuple[str, ...]
    """The healthy ones."""
    steps: int
    fault: OperatorFault | StateFault | None = None
    truth: Truth | None = None

    def __str__(self):
        healthy = ", ".join(
            [
                self.candidate.precision,
                self.candidate.optimizer,
                *["dropout"] * bool(self.candidate.dropout),
                *self.changes,
            ]
        )
        if not self.fault:
            return healthy
        return f"{self.fault}; moves the {' '.join(self.truth.moved)} by {self.truth.size:.2g}; {healthy}"


def sites_of(setup):
    """In the setup's own precision, since models choose their path by it."""
    model = setup.build_model()
    with torch.autocast("cpu", enabled=setup.precision == "bf16"), SiteFinder(model) as finder:
        loss(model, setup.batch(0))
    return finder.sites


def _optimizer_kernel(rng, setup, model):
    accepted = inspect.signature(OPTIMIZERS[setup.optimizer][0]).parameters
    # Only the Adam family has a fused kernel that takes sharded tensors.
    fused = "fused" in accepted and (setup.engine not in SHARDED or "betas" in accepted)
    kernels = ["foreach"] * ("foreach" in accepted) + ["fused"] * fused
    return kernels and (f"{(kernel := rng.choice(kernels))} optimizer", {"optimizer_kernel": kernel})


def _model_kernel(rng, setup, model):
    kernels = [("attn_implementation", "eager")] * (model.config._attn_implementation == "sdpa")
    if ARCHITECTURES[setup.architecture].kind == "experts":
        kernels += [("experts_implementation", "eager"), ("experts_implementation", "batched_mm")]
    return kernels and ("=".join(kernel := rng.choice(kernels)), {"kernels": (kernel,)})


def _checkpointing(rng, setup, model):
    kind = rng.choice(["torch", "torch", "reentrant"])
    return blocks(model) and (f"{kind} checkpointing", {"checkpoint": blocks(model), "checkpoint_kind": kind})


def _channels_last(rng, setup, model):
    fits = setup.engine not in SHARDED and any(p.dim() == 4 for p in model.parameters())  # FSDP needs contiguity
    unsafe = setup.architecture == "regnet"  # in this layout it corrupts the heap, in plain PyTorch on a CPU
    return fits and not unsafe and ("channels-last", {"channels_last": True})


def _microbatches(rng, setup, model):
    if setup.dropout:  # another split would draw other masks
        return None
    count = 2 if setup.engine else rng.choice([2, 4])
    return f"{count} microbatches", {"microbatches": count}


def _resume(rng, setup, model):
    return f"resume at {(step := rng.randrange(1, STEPS))}", {"resume_at": step}


def _identity(rng, setup, model):
    sites = [site for site in sites_of(setup) if site.operator in IDENTITIES]
    operator = rng.choice(sorted({site.operator for site in sites}))
    return f"{operator} rewritten", {"rewritten": tuple(site for site in sites if site.operator == operator)}


_CHANGES = (_model_kernel, _optimizer_kernel, _checkpointing, _channels_last, _microbatches, _resume, _identity)


def _draw_reference(rng, architecture):
    dropout = 0.1 * (rng.random() < _DROPOUT_SHARE)
    return Setup(
        architecture=architecture,
        dropout=dropout,
        microbatches=RANKS if dropout and rng.random() < 0.5 else 1,
        seed=rng.randrange(10**6),
        optimizer=rng.choice([*OPTIMIZERS, "AdamW", "AdamW", "SGD with momentum"]),
        scheduled=rng.random() < 0.3,
        clip_norm=1.0 if rng.random() < 0.3 else None,
        tables_as_attributes=rng.random() < 0.5,
    )


def _draw_changes(rng, reference, precision, model):
    """Two setups that should do the same maths, and how they differ."""
    engine = None
    # With dropout, the ranks must take the place of the reference's microbatches. BatchNorm would notice that.
    fits = reference.parts == RANKS and not any(hasattr(module, "running_mean") for module in model.modules())
    if rng.random() < _DISTRIBUTED_SHARE * (2 * fits if reference.dropout else 1):
        engines = ["DDP", "ZeRO", "FSDP1", "FSDP2"] + ["FSDP2 with bf16 weights"] * 3 * (precision == "bf16")
        engine = rng.choice([name for name in engines if name not in _UNSUITED.get(reference.optimizer, ())])
    autocast = precision == "bf16" and engine != "FSDP2 with bf16 weights"
    candidate, names = dataclasses.replace(reference, engine=engine, autocast=autocast), [engine] * bool(engine)
    candidate = dataclasses.replace(candidate, microbatches=1) if engine else candidate
    if precision == "bf16" and rng.random() < 0.5:
        reference = dataclasses.replace(reference, autocast=True)
    elif autocast:
        names.append("autocast")
    for change in sorted(rng.sample(_CHANGES, rng.choice([1, 2, 2, 3]) - bool(engine)), key=_CHANGES.index):
        if drawn := change(rng, candidate, model):
            names.append(drawn[0])
            candidate = dataclasses.replace(candidate, **drawn[1])
    return reference, candidate, tuple(names)


def _healthy_steps(candidate, expected, onset):
    """The candidate's steps and its run as it stands before `onset`; None unless every step is the reference's."""
    run, steps, start = PlainRun(candidate), [], None
    for healthy in expected:
        start = run.copy() if run.step == onset else start
        step = run.advance()
        # Wrappers treat a parameter without a gradient each in a way of its own.
        if movements(healthy, step) or (candidate.engine and not step.all_parts_reach_all_parameters):
            return None
        steps.append(step)
    return steps, start


def _targets(kind, start, step):
    """The (name, key) of each piece of state of this kind."""
    model, setup = start.model, start.setup
    trained = [name for name, _ in model.named_parameters() if ("gradient", name) in step.tensors]
    if kind in ("gradient", "parameter"):
        return [(name, None) for name in (trained if kind == "gradient" else dict(model.named_parameters()))]
    if kind == "optimizer state":
        entries = [(name, values) for (phase, name), values in step.tensors.items() if phase == "optimizer"]
        # Under FSDP1 a flat parameter has one step count for all that it holds.
        return [tuple(name.rsplit(".", 1)) for name, values in entries if values.ndim or setup.engine != "FSDP1"]
    if kind == "setting":
        group = start.optimizer.param_groups[0]
        numbers = [(name, None) for name, value in group.items() if isinstance(value, float) and value]
        return numbers + [("betas", place) for place in range(len(group.get("betas", ())))]
    held = dict(model.named_buffers()) if kind == "buffer" else attributes(model)
    if kind == "attribute":
        with_buffers = {f"{name.rpartition('.')[0]}.training" for name, _ in model.named_buffers()}
        plain = {name: value for name, value in held.items() if isinstance(value, bool | float)}
        return [(n, None) for n, value in plain.items() if value and (n in with_buffers or not n.endswith("training"))]
    return [(name, None) for name, value in held.items() if isinstance(value, Tensor) and value.is_floating_point()]


def _mutations_for(kind, name, start):
    if kind == "attribute" and attributes(start.model)[name] is True:
        return ["zero"]
    if kind in ("attribute", "setting"):
        return ["scale"]
    return ELEMENTWISE if start.setup.engine in SHARDED else KINDS


def _faults(rng, start, step):
    """Each kind gets several draws in a row, so that kinds whose draws are often too small are not crowded out."""
    setup, onset, sites = start.setup, start.step, None
    while True:
        (kind,) = rng.choices(list(_FAULT_KINDS), list(_FAULT_KINDS.values()))
        # Only replicas have a copy of the state on each rank.
        may_differ = setup.engine if kind in ("forward", "backward") else setup.engine == "DDP" and kind in _REPLICATED
        rank = rng.randrange(RANKS) if may_differ and rng.random() < _ONE_RANK_SHARE else None
        if kind in ("forward", "backward"):
            half_only = setup.autocast and rng.random() < _HALF_ONLY_SHARE
            sites = sites or sites_of(setup)
            chosen = [site for site, has_backward in sites.items() if has_backward or kind == "forward"]
            for site in rng.choices(chosen, k=_DRAWS_PER_KIND):
                mutation = draw_mutation(rng, setup.precision, half_only=half_only)
                yield OperatorFault(
                    onset=onset, site=site, direction=kind, mutation=mutation, rank=rank, half_only=half_only
                )
        elif targets := _targets(kind, start, step):
            for name, key in rng.choices(targets, k=_DRAWS_PER_KIND):
                mutation = draw_mutation(rng, setup.precision, _mutations_for(kind, name, start))
                lasting = kind not in ("setting", "attribute") and rng.random() < 0.5
                yield StateFault(
                    onset=onset, kind=kind, name=name, key=key, mutation=mutation, lasting=lasting, rank=rank
                )


def truth_of(fault, start, healthy_steps):
    """None unless the fault is large enough to count at the first step at which it can move a tensor."""
    run = start.copy(dataclasses.replace(fault, half_only=False) if fault.half_only else fault)
    try:
        for _ in range(1 + fault.is_latent):
            faulty = run.advance()
    except Exception:  # a fault that crashes plain PyTorch needs no judge
        return None
    healthy = healthy_steps[run.step - 1]
    moved = movements(healthy, faulty)
    if max(moved.values(), default=0) < COUNTS_FROM or (fault.half_only and direct_size(moved) < HALF_ONLY_COUNTS_FROM):
        return None
    largest = max(sorted(moved), key=moved.get)
    return Truth(
        steps=tuple(range(fault.onset, run.step)),
        size=moved[largest],
        moved=largest,
        direct_size=direct_size(moved),
        signatures=true_signatures(healthy, faulty, start.setup.engine),
    )


def _draw_pair(rng, architecture, onset, precision=None):
    """The trial without its fault, the candidate's steps, and its run before the onset."""
    precision = precision or ("bf16" if rng.random() < _BF16_SHARE else "fp32")
    base, steps = _draw_reference(rng, architecture), STEPS if onset is None else onset + 2
    run = PlainRun(base)
    expected = [run.advance() for _ in range(steps)]
    if not all(map(is_finite, expected)):
        raise RuntimeError(f"{base} does not train.")
    for _ in range(_MOST_DRAWS):
        reference, candidate, changes = _draw_changes(rng, base, precision, run.model)
        # A later resume would undo a fault in state that is not saved.
        if not changes or (onset is not None and (candidate.resume_at or 0) > onset):
            continue
        try:
            healthy = _healthy_steps(candidate, expected, onset)
        except RuntimeError:
            if candidate.checkpoint_kind != "reentrant":  # which fails in blocks that get tensors by keyword
                raise
        else:
            if healthy:
                return Trial(reference=reference, candidate=candidate, changes=changes, steps=steps), *healthy
    raise RuntimeError(f"No change to {base} was healthy.")


def draw(label, seed):
    """`label` is 'fault' or 'healthy', an architecture and a number, joined by slashes."""
    kind, architecture, _ = label.split("/")
    rng = random.Random(f"{seed}/{label}")
    trial, steps, start = _draw_pair(rng, architecture, rng.randrange(STEPS) if kind == "fault" else None)
    if kind == "healthy":
        return trial
    for fault in itertools.islice(_faults(rng, start, steps[start.step]), _MOST_DRAWS):
        if truth := truth_of(fault, start, steps):
            return dataclasses.replace(trial, fault=fault, truth=truth)
    raise RuntimeError(f"No fault drawn for {label} was large enough.")
