"""From two transcripts to a line, in this process. Each fault is one edit to a copy of a model's source."""

import linecache
import types

import pytest
import torch

from paritylab._core.formats import EPSILON
from paritylab._instrument.tracing.guide import Guide
from paritylab._instrument.tracing.tracer import OperatorTracer
from paritylab._locate.departures import Pair, departures, of_parameter, strong
from paritylab._locate.naming import place_of
from paritylab._measure.trace import ROOT

SOURCE = """
import torch
from torch import nn

class Gated(torch.autograd.Function):
    @staticmethod
    def forward(context, a, b):
        context.save_for_backward(a, b)
        return a.sigmoid() * b

    @staticmethod
    def backward(context, gradient):
        a, b = context.saved_tensors
        s = a.sigmoid()
        slope = s * (1 - s)
        of_a = gradient * b * slope * 2 / 2
        of_b = gradient * s
        return of_a, of_b

class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)

    def forward(self, x, cos, sin, extras, mask=None, heat=1.0):
        q, k, v = self.qkv(x).chunk(3, -1)
        q = q * cos + q.flip(-1) * sin
        q = q.view(3, 2, 4).transpose(0, 1)
        k = k.view(3, 2, 4).transpose(0, 1)
        scores = q @ k.mT + extras["bias"]
        scores = scores / heat
        if mask is not None:
            scores = scores.masked_fill(mask, -9)
        scores = scores - scores.amax(-1, keepdim=True).detach()
        weights = scores.softmax(-1)
        mixed = weights @ v.view(3, 2, 4).transpose(0, 1)
        return mixed.transpose(0, 1).reshape(3, 8), weights

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.norm = Attention(), nn.LayerNorm(8)
        self.gate, self.up, self.down = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x, cos, sin, extras, heat=1.0):
        x = x + 0.7 * self.attention(x, cos, sin, extras, (x[:, 0] > x[1, 0])[None], heat=heat)[0]
        normed = self.norm(x)
        share = x[:, :3].mean(1).view(3, 1)
        normed = (x[:, :3] * share).repeat(1, 3)[:, :8] + normed
        a = self.gate(normed)
        b = self.up(normed)
        hidden = Gated.apply(a, b)
        return x + self.down(hidden)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.block, self.last = nn.Linear(8, 8), Block(), nn.Linear(8, 8)
        self.mix = nn.MultiheadAttention(8, 2)

    def forward(self, x):
        angles = torch.arange(24.0).view(3, 8)
        bias = torch.ones(3, 3).triu(1) * -2
        x = self.block(self.first(x), angles.cos(), angles.sin(), {"bias": bias})
        x = self.block(x, x.cos(), x.sin(), {"bias": bias}, heat=2.0)
        x = self.mix(x, x, x)[0]
        x = self.last(x)
        return x
"""
ATTENTION, WEIGHT = "block.attention", "block.up.weight"
FAULTS = {
    "misread shape": ("k.view(3, 2, 4).transpose(0, 1)", "k.reshape(2, 3, 4)", ATTENTION, "forward"),
    # The block might have undone the other order.
    "misread output": ("mixed.transpose(0, 1).", "mixed.", "block", "forward"),
    "value that is also returned": ("softmax(-1)", "softmax(-2)", ATTENTION, "forward"),
    "constant from outside": ("triu(1)", "triu(2)", ROOT, "forward"),
    "constant that is passed on": ("angles.cos(),", "angles.tan(),", ROOT, "forward"),
    "unpacked in another order": ("q, k, v =", "q, v, k =", ATTENTION, "forward"),
    "arguments of a Function": ("apply(a, b)", "apply(b, a)", "block", "forward"),
    "constants in another order": ("attention(x, cos, sin", "attention(x, sin, cos", "block", "forward"),
    "earlier tensor": ("self.gate(normed)", "self.gate(x)", "block", "forward"),
    "another module": ("b = self.up(", "b = self.gate(", "block", "forward"),
    "setting that is passed on": ("heat=2.0", "heat=3.0", ROOT, "forward"),
    "mask left out": (" (x[:, 0] > x[1, 0])[None],", "", "block", "forward"),
    "not the same tensor thrice": ("mix(x, x, x)", "mix(x, value=x, key=x.flip(-1) * 2)", ROOT, "forward"),
    "called twice": ("x = self.last(x)", "x = self.last(self.last(x))", ROOT, "forward"),
    "broadcast along another dimension": ("view(3, 1)", "view(1, 3)", "block", "forward"),
    "called without gradients": ("self.up(normed)", "torch.no_grad()(self.up)(normed)", "block", "backward"),
    "no residual": ("x + self.down", "self.down", "block", "forward"),
    "detached residual": ("x + self.down", "x.detach() + self.down", "block", "backward"),
    "detached branch": ("self.norm(x)", "self.norm(x.detach())", "block", "backward"),
    "detached beside a shared one": ("q @ k.mT", "q @ k.mT.detach()", ATTENTION, "backward"),
    "step of a backward": ("(1 - s)", "(1 + s)", "block", "backward"),
    "gradients in another order": ("return of_a, of_b", "return of_b, of_a", "block", "backward"),
    "gradient left out": ("return of_a, of_b", "return of_a, None", "block", "backward"),
}


def trace(source, file, half, **options):
    file.write_text(source)
    linecache.checkcache(str(file))
    module = types.ModuleType(file.stem)
    exec(compile(source, file, "exec"), vars(module))
    torch.manual_seed(0)
    model, rows = module.Model(), torch.randn(3, 8)
    tracer = OperatorTracer(dict(model.named_modules()), parameters=frozenset([WEIGHT]), **options)
    with tracer.tracing(types.SimpleNamespace(microbatch=0), 1.0):
        with torch.autocast("cpu", enabled=half):
            loss = model(rows).float().square().mean()
        tracer.at_loss(loss).backward()
    return tracer.traces[0]


def located(folder, old, new, source=SOURCE, half=False):
    assert source.count(old) == 1
    unit = EPSILON["bf16" if half else "fp32"]
    guide = Guide([trace(source.replace(old, new), folder / "candidate.py", half)], unit)
    sides = (
        trace(source, folder / "reference.py", half, guides={0: guide}, perturbation=amount) for amount in (0, unit)
    )
    pair = Pair(guide, *sides)
    found = [*departures(pair), *of_parameter(pair, WEIGHT, pair.candidate.gradient_of(WEIGHT), False)]
    return place_of(0, strong(found, False))


@pytest.mark.parametrize("fault", FAULTS)
def test_the_edited_line_is_blamed(fault, tmp_path):
    old, new, module, direction = FAULTS[fault]
    place, line = located(tmp_path, old, new), SOURCE[: SOURCE.index(old)].count("\n") + 1
    assert (place.module, place.direction, place.line) == (module, direction, line), place.cause
    assert place.file == str(tmp_path / "candidate.py")


def test_a_module_is_not_blamed_for_a_mask_of_another_shape(tmp_path):
    place = located(tmp_path, "[None]", "[:, None]")
    assert place.module == "block" and "the shape of mask is (3, 1), against (1, 3)" in place.cause
    assert any("[:, None]" in linecache.getline(*line[:2]) for line in (*place.stack[:1], *place.suspects))


def test_a_router_is_blamed_and_not_the_call_that_it_chooses(tmp_path):
    routed = "scores = x.sum(0).softmax(0)\n        x = (self.last, self.first)[int(scores[0] > 1)](x) * scores"
    place = located(
        tmp_path, "x.sum(0).softmax(0)", "x.sum(0).softmax(0) + 1", SOURCE.replace("x = self.last(x)", routed)
    )
    assert (place.module, place.operator) == (ROOT, "add"), place.cause


def test_a_call_that_is_left_out_is_named(tmp_path):
    place = located(tmp_path, "x = self.last(x)", "pass")
    assert place.module == ROOT and "The reference calls last on the way" in place.cause
    assert "self.last(x)" in linecache.getline(*place.counterpart[:2])


def test_a_shared_modules_gradient_that_autograd_casts(tmp_path):
    source = SOURCE.replace("b = self.up(normed)", "b = self.up.weight").replace(
        "(a, b)\n        return x", "(a[:1].expand(8, 8), b)[:3]\n        return x"
    )
    source = source.replace("of_b = gradient * s", "of_b = (gradient * s).bfloat16()")
    place = located(tmp_path, "(gradient * s)", "(gradient * a)", source, half=True)
    assert (place.module, linecache.getline(*place.stack[0][:2]).split()[0]) == ("block", "of_b"), place.cause
