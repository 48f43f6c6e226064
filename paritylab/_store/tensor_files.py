"""Reading and writing safetensors files without that library, which a user's job need not have."""

import functools
import json
from pathlib import Path

import torch
from torch import Tensor

from paritylab._measure.checksums import bytes_of

_NAMES = {getattr(torch, f"{kind}{n}"): f"{kind[0].upper()}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)}
_NAMES |= {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.bool: "BOOL"}
_NAMES |= {torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.complex64: "C64"}
_NAMES |= {torch.float8_e4m3fnuz: "F8_E4M3FNUZ", torch.float8_e5m2fnuz: "F8_E5M2FNUZ", torch.float8_e8m0fnu: "F8_E8M0"}
_DTYPES = {name: dtype for dtype, name in _NAMES.items()}


def save(tensors: dict[str, Tensor], path: Path) -> None:
    ordered, header, end = sorted(tensors.items(), key=lambda item: -item[1].itemsize), {}, 0  # keeps each aligned
    for name, tensor in ordered:
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": _NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(bytes_of(tensor.detach()).numpy().data for _, tensor in ordered)


def load(path: Path) -> dict[str, Tensor]:
    """The tensors are mapped from the file. Writing to one leaves the file as it is."""
    data = torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8, device="cpu")
    length = int.from_bytes(data[:8].numpy(), "little")
    header, body = json.loads(bytes(data[8:][:length].numpy())), data[8:][length:]
    return {
        name: body[slice(*entry["data_offsets"])].view(_DTYPES[entry["dtype"]]).view(entry["shape"])
        for name, entry in header.items()
    }


@functools.lru_cache(maxsize=16)
def _starts(path: Path, stamp: int) -> dict[str, int]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(length, path.stat().st_size)))
    return {name: 8 + length + entry["data_offsets"][0] for name, entry in header.items()}


def start_of(path: Path, number: int) -> int:
    """Where the tensor with that number for a name begins in the file; or its only one, which is named "values"."""
    starts = _starts(path, path.stat().st_mtime_ns)
    return starts["values" if "values" in starts else str(number)]
