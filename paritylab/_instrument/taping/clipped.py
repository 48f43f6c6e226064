"""Storing clipped gradients as the raw ones times a number, wherever that gives their very bits."""

import numpy as np
import torch
from torch import Tensor

from paritylab._core import Key, Kind
from paritylab._core.digests import digest_of
from paritylab._measure.batching import Pending, chunk_for, uploaded_beside
from paritylab._store import summaries
from paritylab._store.entries import WHOLE, Entry, read_bytes
from paritylab._store.summaries import Held
from paritylab._store.tape_files import TapeFiles

_MOST_FACTORS = 4
"""A script may clip each of a few groups of parameters by its own norm."""
_SEARCHED, _SAMPLED = 1 << 16, 256


def _as_stored(entry: Entry) -> Tensor:
    return entry._replace(scale=1.0).values()


def _likely_factor(clipped: Tensor, raw: Tensor) -> float:
    """The commonest ratio. Each product was rounded, so some ratios are a unit off."""
    for own, before in zip(clipped.reshape(-1).split(_SEARCHED), raw.reshape(-1).split(_SEARCHED)):
        if len(places := before.nonzero().flatten()[:_SAMPLED]):
            return float((own[places].cpu() / before[places]).mode().values)
    return 1.0


def _reproduced(held: dict[Key, Held], raw: dict[Key, Entry], digests: dict[Key, int], factor: float) -> list[Key]:
    found, waiting, limit = [], {}, chunk_for(each.shard.values for each in held.values())
    for key, ((values, _), array) in held.items():
        if array is not None and (path := raw[key].path):
            product = read_bytes(path, raw[key].place, array.nbytes).view(np.float32) * np.float32(factor)
            found += [key] * (digest_of(product) == digests[key])
        else:
            parts = uploaded_beside(values, [_as_stored(raw[key])], limit)
            waiting[key] = Pending(torch.stack([(own == before * factor).all() for own, before in parts]))
    return found + [key for key, equal in waiting.items() if equal.get().all()]


@np.errstate(all="ignore")
def stored_gradients(
    files: TapeFiles, held: dict[Key, Held], earlier: dict[Key, Entry], scale: float
) -> dict[Key, Entry]:
    """`earlier` has the raw gradients that this sub-step has stored, if it clips."""
    digests, found, raw = dict(zip(held, summaries.digests(list(held.values())))), {}, {}
    for key, ((values, region), _) in held.items():
        entry = earlier.get(key.as_kind(Kind.GRADIENT)) if key.kind is Kind.CLIPPED else None
        if entry and (entry.region, entry.dtype, entry.scale) == (region, values.dtype, scale):
            if entry.digest == digests[key]:
                found[key] = entry._replace(key=key)
            elif 0 < entry.norm < np.inf:
                raw[key] = entry
    if raw:
        files.wait_for_replicas()
    for _ in range(_MOST_FACTORS):
        if not (left := {key: held[key] for key in raw if key not in found}):
            break
        source = max(left, key=lambda key: left[key].shard.values.numel())
        factor = _likely_factor(held[source].shard.values, _as_stored(raw[source]))
        for key in _reproduced(left, raw, digests, factor):
            _, region, dtype, _, _, norm, path, place, *_ = raw[key]
            found[key] = Entry(key, region, dtype, WHOLE, digests[key], norm * abs(factor), path, place, scale, factor)
        del raw[source]
    rest = {key: each for key, each in held.items() if key not in found}
    found |= files.stored(rest, WHOLE, scale, [digests[key] for key in rest])
    return {key: found[key] for key in held}
