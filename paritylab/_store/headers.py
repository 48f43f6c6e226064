"""What recordings and tapes say of a step besides its tensors."""

from collections.abc import Callable
from typing import Any

from paritylab._judge.rules.inputs import Header
from paritylab._measure import Facts


def joined_headers(first: Header, later: Header) -> Header:
    """One header for two sub-steps. The inputs are the first's, since later ones may be outputs, as in a GAN."""
    joined = first | {name: later[name] for name in ("groups", "owned", "numbers") if name in later}
    latest = "cut", "late", "left_loop", "half_casts", "obstacles", "call_sites", "unread", "quantized", "stale"
    joined |= {name: later[name] for name in latest if name in later}
    joined |= {"given_gradient": True} if later.get("given_gradient") else {}
    joined |= {name: later[name] for name in ("replayed", "not_replayed", "own_counts", "crashed") if later.get(name)}
    if "loss" in later:
        losses = [header["loss"] for header in (first, later) if header["loss"] is not None]
        joined["loss"], joined["metrics"] = sum(losses) if losses else None, first["metrics"] | later["metrics"]
        joined |= {name: first[name] or later[name] for name in ("skipped", "random", "dropout", "by_hand")}
    return joined


def facts_of(headers: list[Header], named: Callable[[str, int], str]) -> Facts:
    """From each rank's header. `named` gives the name that a rank's parameter goes by."""
    settings: dict[str, dict[str, Any]] = {}
    for rank, header in reversed(list(enumerate(headers))):
        for group in header["groups"]:
            values = {key: tuple(each) if isinstance(each, list) else each for key, each in group["settings"].items()}
            settings |= {named(name, rank): values for name in group["names"]}
    losses, skipped = [h["loss"] for h in headers if h["loss"] is not None], any(h["skipped"] for h in headers)
    return Facts(
        settings=settings,
        loss=sum(losses) / len(losses) if losses else None,
        number_entries=frozenset(headers[-1].get("numbers", ())),
        quantized=frozenset(named(n, rank) for rank, header in enumerate(headers) for n in header.get("quantized", ())),
        skipped=skipped,
        may_overflow=skipped or headers[0]["loss_scale"] != 1,
        used_random=any(header["dropout"] or header.get("random") for header in headers),
        **{name: headers[0][name] for name in ("loss_scale", "loss_format", "metrics", "clipped_while_scaled")},
    )


def remember_rows(rows: set[int], headers: list[Header]) -> None:
    """Add the digests of a step's input rows, up to a million, so that a later step can be seen to repeat them."""
    if len(rows) < 1_000_000:
        rows.update(row for rank in headers for entry in rank["inputs"] for row in entry["rows"])
