"""torchao's `8bit` and `offload` optimizers, and its `float8` layers.

float8 uses torchao's own emulation of the matrix product. The offloading optimizer is real, but it needs a GPU, so
its streams and pinned memory are IMITATIONS. The fault: the loss is 1% too large.
"""

import functools
from unittest import mock

import torch
import torchao.float8
import torchao.optim
from common import FAULT, WORDS, Decoder, batches, cross_entropy, finish


def imitate_gpu():
    empty_like = torch.empty_like
    torch.empty_like = lambda *args, pin_memory=False, **kwargs: empty_like(*args, **kwargs)
    torch.cuda.Stream = torch.cuda.stream = torch.cuda.current_stream = mock.MagicMock()
    torch.Tensor.record_stream = lambda tensor, stream: None
    torchao.optim.cpu_offload.get_available_devices = lambda: ["cuda"]


model, make = Decoder(layers=1, width=64), functools.partial(torch.optim.AdamW, lr=1e-3)
if "float8" in WORDS:
    torchao.float8.convert_to_float8_training(model.layers, config=torchao.float8.Float8LinearConfig(emulate=True))
if "8bit" in WORDS:
    make = functools.partial(torchao.optim.AdamW8bit, lr=1e-3)
if "offload" in WORDS:
    imitate_gpu()
    make = functools.partial(torchao.optim.CPUOffloadOptimizer, offload_gradients=True, lr=1e-3)
optimizer = make(model.parameters())
for tokens, targets in batches():
    (cross_entropy(model(tokens), targets) * (1.01 if FAULT else 1)).backward()
    optimizer.step()
    optimizer.zero_grad()
finish(model)
