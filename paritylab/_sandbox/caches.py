"""The caches to which a run may add, so that nothing is downloaded or compiled once for each run.

A cache is described by the names that its library uses, not by its folder alone. A variable such as HF_DATASETS_CACHE
often points to a folder that holds the user's checkpoints too, and keeping a file private only costs time.
"""

import getpass
import os
import re
from collections.abc import Mapping

_ANYTHING = ".+"
_HUB = r"(models|datasets|spaces|kernels)--.+|\.locks(/.+)?"
_DATA_SETS = r"downloads(/.+)?|_[^/]+\.lock|[^/]+/[^/]+/\d+\.\d+\.\d+/[0-9a-f]{16}[^/]*(/(?!cache-|tmp).+)?"
"""Without what `Dataset.map` keeps there: one side could otherwise train on data that the other had prepared."""
_TRITON = r"([A-Z2-7]{52}|[0-9a-f]{64})(/.+)?"
_INDUCTOR = r"(fxgraph|aotautograd|locks|triton)/.+|[a-z2-7]{2}/([a-z2-7]{52}.*|[.\d]+\.tmp)"
_EXTENSIONS = r"(py\d+\w*/)?[^/]+/(build\.ninja|\.ninja_(log|deps)|main\.cpp|cuda\.cu|[^/]+\.s?o)"
"""Without the file `lock`: if a killed run left it there, every later build would wait for ever."""


def shared_caches(environment: Mapping[str, str], folder: str) -> list[str]:
    """Regular expressions for the paths in those caches, for a job with this environment that runs in `folder`."""
    get = environment.get
    home = get("HOME") or os.path.expanduser("~")
    cache = get("XDG_CACHE_HOME") or f"{home}/.cache"
    hugging_face, temporary = get("HF_HOME") or f"{cache}/huggingface", get("TMPDIR") or "/tmp"
    inductor = f"{temporary}/torchinductor_{_user()}"
    caches = [
        (get("HF_HUB_CACHE") or get("HUGGINGFACE_HUB_CACHE") or f"{hugging_face}/hub", _HUB),
        (get("HF_DATASETS_CACHE") or f"{hugging_face}/datasets", _DATA_SETS),
        (get("TRITON_CACHE_DIR") or f"{get('TRITON_HOME') or home}/.triton/cache", _TRITON),
        (get("TORCHINDUCTOR_CACHE_DIR") or inductor, _INDUCTOR),
        (f"{inductor}/precompiled_headers", _ANYTHING),  # they stay there, whatever the variable says
        (get("TORCH_EXTENSIONS_DIR") or f"{cache}/torch_extensions", _EXTENSIONS),
        (f"{get('TORCH_HOME') or f'{cache}/torch'}/hub", _ANYTHING),
        (f"{home}/.nv", _ANYTHING),
        *((f"{cache}/{name}", _ANYTHING) for name in ("torch/kernels", "pip", "uv", "matplotlib")),
    ]
    patterns = []
    for given, names in caches:
        path = os.path.realpath(os.path.join(folder, re.sub(r"^~(?=/)", lambda _: home, given)))
        if names != _ANYTHING or not f"{folder}/".startswith(f"{path}/"):
            patterns.append(f"{re.escape(path)}/(?:{names})")
    return patterns


def _user() -> str:
    """As inductor names its folder."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"uid_{os.getuid()}"
