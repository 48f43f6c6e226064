"""Advice in terms of the lab's controls, where the rest of paritylab names an argument or a flag."""

import re

_MORE = "under More options"
_CONTROLS = {
    r"Divide the reference's batch in the same way, with .*": "Set Reference to “split like the candidate”.",
    r"--reference as-written, or “as written” in the lab": "set Reference to “as written”",
    r"result\.(locate|explain)\(\)(?: \(--locate\))?": lambda found: f"The {found[1].capitalize()} button",
    r"pass same_start=True \(--same-start\)": f"tick Same start {_MORE}",
    r'pass batches="taped" \(--batches taped\)': "set Batches to “taped”",
    r'([Pp])ass dropout="off"': lambda found: f"{'S' if found[1] == 'P' else 's'}et Dropout to “off”",
    r"([Pp])ass steps=(\d+)": lambda found: f"{'S' if found[1] == 'P' else 's'}et Steps to {found[2]}",
    r'Use tolerance=["\']auto["\']': "Set Tolerance to “auto”",
    r"pass `cwd=` in place of `cd`|pass its folder as `cwd`": f"set Folder {_MORE}",
    r"compare with a commit \(--against\)": f"set Reference's commit {_MORE}",
    r"`(workdir|keep_files|timeout|from_step|ignore)`(?: \(--[\w-]+\))?": (
        lambda found: f"{found[1].replace('_', ' ').capitalize()} ({_MORE})"
    ),
    r"\(--max-runs\)": _MORE,
}


def for_the_lab(text: str) -> str:
    for pattern, control in _CONTROLS.items():
        text = re.sub(pattern, control, text)  # type: ignore[call-overload]
    return text.replace(", and The ", ", and the ")
