"""Temporary folders, and the caches that runs share."""

import re
import subprocess

import pytest

from paritylab._core.files import scratch_folder
from paritylab._sandbox.caches import shared_caches


def test_only_folders_whose_owner_has_died_are_swept(tmp_path):
    (tmp_path / "paritylab-notebooks").mkdir()
    with scratch_folder(tmp_path) as dead:
        (dead / "read-only").mkdir(0o500)
        subprocess.run(["cp", "-r", dead, tmp_path / "paritylab-dead"], check=True)
    with scratch_folder(tmp_path) as living, scratch_folder(tmp_path) as newer:
        assert set(tmp_path.iterdir()) == {tmp_path / "paritylab-notebooks", living, newer}


@pytest.mark.parametrize(
    ("variables", "path", "shared"),
    [
        ({}, "/home/me/.cache/huggingface/hub/models--a", True),
        ({}, "/home/me/.cache/torch_extensions/py311_cpu/op/op.so", True),
        ({}, "/home/me/.cache/torch_extensions/py311_cpu/op/lock", False),
        ({}, "/home/me/.cache/nanochat/checkpoints", False),
        ({"HF_HOME": "/scratch/me"}, "/scratch/me/hub/models--a", True),
        ({"HF_HOME": "/scratch/me"}, "/scratch/me/run1", False),
        ({"HF_DATASETS_CACHE": "/scratch/hf"}, "/scratch/hf/runs/last.pt", False),
        ({"HF_DATASETS_CACHE": "~/d"}, "/home/me/d/json/default/0.0.0/0123456789abcdef/json-train.arrow", True),
        ({"HF_DATASETS_CACHE": "~/d"}, "/home/me/d/json/default/0.0.0/0123456789abcdef/cache-12ab.arrow", False),
        ({"HF_DATASETS_CACHE": "."}, "/cache/job/uv.lock", False),
        ({"TRITON_CACHE_DIR": "/cache"}, "/cache/job/out", False),
        ({"TORCH_HOME": "/cache"}, "/cache/hub/checkpoints/resnet.pth", True),
    ],
)
def test_caches_are_shared_but_not_what_else_their_folders_hold(variables, path, shared):
    caches = shared_caches({"HOME": "/home/me"} | variables, "/cache/job")
    assert any(re.fullmatch(cache, path) for cache in caches) == shared
