"""What the first step shows of a job: its number formats, its dropout, and whether it has a ReLU or top-k choice."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from paritylab._core import coarsest, format_of
from paritylab._core.torch_private import DropoutBase, saved_tensors
from paritylab._state import is_a

# Autograd nodes whose gradients are continuous. Anything else, such as a custom function, may make a choice.
_SMOOTH = re.compile(
    "(torch::autograd::)?(AccumulateGrad|CopyBackwards|("
    "Add|Addcmul|Div|Mul|Neg|Pow|Reciprocal|Rsqrt|Rsub|Sqrt|Sub|Cos|Sin|Erf|Exp|Log|Log1P|"
    "Addmm|Addmv|Baddbmm|Bmm|Dot|Linear|Mm|Mv|Convolution|Embedding|MkldnnRnnLayer|ScaledDotProduct[A-Za-z]*|"
    "Gelu|Glu|LogSigmoid|Mish|Sigmoid|Silu|Softplus|Tanh|(Log|Safe)?Softmax|Logsumexp|NativeDropout|"
    "(Cudnn|Native)(Batch|Group|Layer)Norm(Legit)?|FusedRmsNorm|(Adaptive)?AvgPool[23]D|Cumsum|Mean|Sum|Var|"
    "BinaryCrossEntropyWithLogits|HuberLoss|MseLoss|NllLoss(2D)?|SmoothL1Loss|"
    "Alias|AsStrided|Cat|Clone|ConstantPadNd|Expand|Flip|MaskedFill|Permute|Repeat|ReshapeAlias|Roll|Select|Slice|"
    "(Unsafe)?Split(WithSizes)?|Squeeze|Stack|T|ToCopy|Transpose|Unbind|Unsqueeze|(Unsafe)?View|"
    "BackwardHookFunction|RegisterPostBackwardFunction|_DDPSink|_FromTorchTensor|_ToTorchTensor|Redistribute"
    r")Backward\d*)"
)
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d


def nodes_behind(root: Tensor | None) -> Iterator[Node]:
    """The autograd graph that leads to `root`."""
    waiting = [] if root is None or root.grad_fn is None else [root.grad_fn]
    seen = set(waiting)
    while waiting:
        yield (node := waiting.pop())
        news = {earlier for earlier, _ in node.next_functions if earlier is not None} - seen
        seen |= news
        waiting += news


def is_smooth(root: Tensor | None) -> bool:
    if root is None or root.grad_fn is None:
        return False
    return all(_SMOOTH.fullmatch(node.name()) for node in nodes_behind(root))


def _weights(module: nn.Module) -> list[Tensor]:
    """Flattening wrappers leave plain tensors in place of the parameters."""
    given = [value for name, value in vars(module).items() if name.startswith("weight") or name.endswith("_weight")]
    # A parametrization keeps them in a module below.
    given += module.parameters(recurse=isinstance(module, (*_CONVOLUTIONS, nn.RNNBase)))
    given = [weight for weight in given if isinstance(weight, Tensor) and not nn.parameter.is_lazy(weight)]
    return [weight for weight in given if weight.dim() and format_of(weight.dtype)]


def _uses_tf32(module: nn.Module) -> bool:
    """Whether this module would use TF32 on a GPU. cuDNN has switches of its own, which are on by default."""
    cudnn: Any = torch.backends.cudnn
    switch = torch.backends.cuda.matmul
    if cudnn.enabled and isinstance(module, (*_CONVOLUTIONS, nn.RNNBase)):
        switch = cudnn.rnn if isinstance(module, nn.RNNBase) else cudnn.conv
    return switch.fp32_precision == "tf32" and torch.cuda.is_tf32_supported()


def _formats_of_weights(module: nn.Module, on_gpu: bool = False) -> Iterator[str | None]:
    for weight in _weights(module):
        tf32 = weight.dtype == torch.float32 and (on_gpu or weight.is_cuda) and _uses_tf32(module)
        yield "tf32" if tf32 else format_of(weight.dtype)


def _drops(module: Any) -> bool:
    return isinstance(module, DropoutBase) and module.training and module.p > 0


class FirstStep:
    def __init__(self) -> None:
        self.dropout = False
        self.smooth = True
        self.loss_devices: list[torch.device] = []
        self.formats: set[str | None] = set()
        self.compiled = False
        self.autocast: str | None = None
        self._trained: Counter[str | None] = Counter()

    @property
    def half_weights(self) -> str | None:
        """The half format in which most trained weights take part in the forward pass, if they do."""
        return next((name for name, _ in (+self._trained).most_common(1) if name in ("bf16", "fp16")), None)

    def module_called(self, module: nn.Module) -> None:
        """Call this during a forward pass, when autocast is on and a wrapper has cast the weights."""
        weights = _weights(module)
        for kind in {"cpu", "cuda", *(weight.device.type for weight in weights)}:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                self.autocast = format_of(torch.get_autocast_dtype(kind))
                self.formats.add(self.autocast)
        for weight in weights:
            self._trained[format_of(weight.dtype)] += weight.numel() * weight.requires_grad
        self.formats.update(_formats_of_weights(module))
        self.dropout |= _drops(module)
        self.compiled |= is_a(module, "OptimizedModule")

    def backward_called(self, root: Tensor | None) -> None:
        self.smooth = self.smooth and is_smooth(root)
        self.loss_devices += [] if root is None else [root.device]
        # No module is called inside a compiled region, but what it keeps for backward shows its autocast and casts.
        for node in nodes_behind(root):
            if node.name() == "CompiledFunctionBackward":
                self.compiled = True
                self.formats |= {format_of(tensor.dtype) for tensor in saved_tensors(node)} & {"bf16", "fp16", "fp8"}

    def precision(self, all_modules: list[nn.Module], device: torch.device) -> str:
        """The coarsest format in use. If any part is compiled, every module of the model counts as called."""
        modules = all_modules if self.compiled else ()
        hidden = (name for module in modules for name in _formats_of_weights(module, device.type == "cuda"))
        return coarsest(*sorted(filter(None, {*self.formats, *hidden})))  # sorted, so fp16 comes before its equal tf32
