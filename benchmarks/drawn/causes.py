"""Whether the cause that a finding names is true of the fault."""

import numpy as np
from numpy.linalg import norm

from drawn.setups import RANKS

WHOLE_MODEL = "(model)"
FIT = 0.1
"""An account is true if it leaves at most this share of the difference unexplained."""


def _ratio(seen, expected, slack):
    size = np.vdot(expected, expected)
    ratio = np.vdot(seen, expected) / size if size else np.nan
    return ratio if norm(seen - ratio * expected) <= slack else None


def _scalings(seen, expected, slack):
    ratio = _ratio(seen, expected, slack)
    accounts = {"constant ratio": ratio is not None, "sign flipped": norm(seen + expected) <= slack}
    return {name for name, holds in accounts.items() if holds}


def _shards(seen, expected, engine):
    """The ways in which the engine may have cut the tensor in two. FSDP1's cut depends on the other parameters."""
    if not seen.ndim or not (engine or "").startswith("FSDP"):
        return
    cuts = [-(-len(seen) // RANKS) * (seen.size // len(seen))]
    if engine == "FSDP1":
        differing = np.flatnonzero(seen != expected)
        cuts = [differing[0], differing[-1] + 1]
    for cut in cuts:
        if 0 < cut < seen.size:
            yield list(zip(np.split(seen.ravel(), [cut]), np.split(expected.ravel(), [cut])))


def _accounts(key, healthy, faulty, engine):
    seen, expected, before = faulty.tensors.get(key), healthy.tensors.get(key), healthy.before.get(key)
    if seen is None or expected is None:
        return {"missing" if seen is None else "extra"}
    if seen.shape != expected.shape:
        return set()
    if (np.isfinite(seen) != np.isfinite(expected)).any():
        return {"non-finite"}
    slack = FIT * norm(seen - expected)

    def fits(account):
        return account.shape == seen.shape and norm(seen - account) <= slack

    true = _scalings(seen, expected, slack)
    holds = {
        "zero": not seen.any(),
        "permuted": abs(norm(seen) - norm(expected)) <= slack
        and norm(np.sort(seen, axis=None) - np.sort(expected, axis=None)) <= 1e-3 * slack,
    }
    if before is not None and before.shape == seen.shape:
        holds["stale"] = fits(before) or (key[0] == "gradient" and fits(before + expected))
        if key[0] in ("parameter", "optimizer", "buffer"):
            true |= _scalings(seen - before, expected - before, slack)
            holds["not updated"] = fits(before)
            holds["applied twice"] = fits(2 * expected - before)
    weights = healthy.before.get(("parameter", key[1]))
    if weights is not None and key[0] in ("parameter", "gradient"):
        holds["weight decay"] = _ratio(seen - expected, weights, slack) is not None
    for shards in _shards(seen, expected, engine):
        true |= {"one shard"} if any(norm(a - b) <= 1e-3 * slack for a, b in shards) else set()
    return true | {name for name, held in holds.items() if held}


def true_signatures(healthy, faulty, engine):
    """Tensors that the fault leaves alone are absent, since no signature is true of them."""
    keys = healthy.tensors.keys() | faulty.tensors.keys()
    with np.errstate(all="ignore"):
        return {
            key: frozenset(_accounts(key, healthy, faulty, engine))
            for key in keys
            if not np.array_equal(healthy.tensors.get(key), faulty.tensors.get(key))
        }


def holds_fault(module, fault):
    """Whether `module` is the one with the fault in it, or contains that one."""
    return fault.module is not None and (module in ("", WHOLE_MODEL) or f"{fault.module}.".startswith(f"{module}."))


def names_a_cause(finding):
    return finding.signature != "unknown" or finding.phase == "forward"


def is_true(finding, fault, truth):
    """No fault here involves parts of the batch, random numbers or the input, so those causes never are."""
    if finding.phase == "forward" and (fault.direction == "backward" or not holds_fault(finding.tensor, fault)):
        return False
    if finding.signature == "unknown":
        return True
    if finding.signature == "one rank":
        return fault.rank is not None
    if finding.signature == "lost precision":
        return fault.mutation.kind == "round to bf16"
    if fault.is_latent and finding.signature == "different setting":
        return True
    if fault.is_latent and fault.name.rpartition(".")[2] == finding.tensor.rpartition(".")[2]:
        # The finding is about the number itself.
        return finding.signature == ("zero" if fault.mutation.kind == "zero" else "constant ratio")
    key = ("loss", "loss") if finding.phase == "loss" else (finding.phase, finding.tensor)
    return finding.signature in truth.signatures.get(key, ())
