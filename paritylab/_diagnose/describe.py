"""From a departed tensor to a finding: where in the tensor, on which ranks, and with what signature."""

import math
from typing import Any

import torch
from torch import Tensor

from paritylab._core import Key, Kind
from paritylab._diagnose.evidence import Evidence
from paritylab._diagnose.patterns import Pattern, Signature
from paritylab._judge.rules.inputs import OtherInput
from paritylab._measure.sums import distance, norm
from paritylab._result import Finding

_MAP_SIZE = 48


def effects(keys: list[Key]) -> tuple[str, ...]:
    return tuple(": ".join(key.shown) for key in keys)


def plain_finding(step: int, key: Key, signature: Signature, error: float, limit: float, **more: Any) -> Finding:
    more |= {"signature": signature.pattern.value, "cause": signature.cause, "advice": signature.next_step}
    more |= {"ratio": signature.ratio, "other": signature.other, "error": float(error), "limit": float(limit)}
    more |= {"known_cause": signature.known_cause}
    return Finding(step=step, detected_at=step, phase=key.kind.phase, tensor=key.label, **more)


def describe(step: int, key: Key, evidence: Evidence, signature: Signature, **more: Any) -> Finding:
    seen, expected = evidence.candidate, evidence.reference
    size = (norm(expected) if expected is not None else 0.0) or 1.0
    if seen is None or expected is None or seen.shape != expected.shape:
        return plain_finding(step, key, signature, math.inf, evidence.limit / size, **more)
    rank_errors = {rank: distance(tensor, expected) / size for rank, tensor in evidence.replicas.items()}
    if not evidence.sketched:
        if not rank_errors:
            seen = seen.to(expected.device)
            rank_errors = {rank: distance(part.of(seen), part.of(expected)) / size for rank, part in evidence.shards}
        more |= _place_in_tensor(seen, expected)
    # Shards that are all wrong single out no rank.
    stands_out = evidence.replicas or (rank_errors and min(rank_errors.values()) < 0.1 * max(rank_errors.values()))
    rank = max(rank_errors, key=rank_errors.__getitem__) if stands_out else None
    error = distance(seen, expected) / size
    return plain_finding(
        step, key, signature, error, evidence.limit / size, rank=rank, rank_errors=tuple(rank_errors.items()), **more
    )


def _place_in_tensor(seen: Tensor, expected: Tensor) -> dict[str, Any]:
    if not expected.dim() or not expected.numel():
        return {}
    dtype = torch.promote_types(torch.promote_types(seen.dtype, expected.dtype), torch.float32)
    seen, expected = seen.to(expected.device, dtype), expected.to(dtype)
    error = (seen - expected).abs().float().nan_to_num(nan=math.inf, posinf=math.inf).masked_fill(seen == expected, 0)
    matrix = error.reshape(len(error), -1)
    by_row = matrix.amax(dim=1)
    affected = (by_row >= 0.02 * by_row.max()).nonzero().flatten().tolist()
    confined = affected[-1] - affected[0] + 1 <= 0.75 * len(by_row)
    blocks = tuple(min(size, _MAP_SIZE) for size in matrix.shape)
    return {
        "index": tuple(int(position) for position in torch.unravel_index(error.argmax().cpu(), error.shape)),
        "rows": (affected[0], affected[-1]) if confined else None,
        "error_map": tuple(map(tuple, torch.nn.functional.adaptive_max_pool2d(matrix[None].cpu(), blocks)[0].tolist())),
        "shape": tuple(error.shape),
    }


def input_finding(step: int, other: OtherInput) -> Finding:
    lacks = f"{other.lacking} of the reference's {other.total} rows are not among the candidate's"
    share = lacks if other.lacking else "it has further rows"
    if other.all_alike:
        signature = Signature(Pattern.EQUAL_ACROSS_RANKS, f"Every part of the batch holds the same rows: {share}.")
    else:
        cause = "The candidate repeats rows from earlier steps" if other.repeats else "The candidate got different data"
        signature = Signature(Pattern.DIFFERENT_INPUT, f"{cause}: {share}.")
    return plain_finding(step, Key(Kind.INPUT, other.name), signature, other.lacking / other.total or 1.0, 0)


def uneven_signature(side: str, least: float, most: float) -> Signature:
    other = "reference" if side == "candidate" else "candidate"
    return Signature(
        Pattern.LOSS_WEIGHT,
        f"The {side} averages each part of the batch over its own tokens, so that a token weighs from "
        f"{least:.3g} to {most:.3g} times what each does in the {other}.",
        advice="Sum each part's loss, and divide by the tokens of all ranks and microbatches. With Hugging Face's "
        "Trainer, pass on num_items_in_batch and keep average_tokens_across_devices.",
    )
