"""A job writes safetensors files without that library, so each must be able to read the other's."""

import pytest
import safetensors.torch
import torch

from paritylab._store import tensor_files

TENSORS = {
    **{str(dtype): torch.arange(15).reshape(3, 5).to(dtype) for dtype in tensor_files._NAMES},
    "scalar": torch.tensor(2.5),
    "empty": torch.empty(0, 3),
}


@pytest.mark.parametrize(
    ("save", "load"),
    [(tensor_files.save, safetensors.torch.load_file), (safetensors.torch.save_file, tensor_files.load)],
)
def test_files_agree_with_the_library(save, load, tmp_path):
    save(TENSORS, path := tmp_path / "tensors.safetensors")
    shown = lambda tensors: {name: (t.dtype, t.shape, t.tolist()) for name, t in tensors.items()}
    assert shown(load(path)) == shown(TENSORS)
