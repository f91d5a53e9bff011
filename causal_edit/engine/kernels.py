"""Faster arithmetic for the frozen layers of a private view."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from causal_edit.sites import linear_weight

_FEWEST_ROWS_FOR_ONEDNN, _NARROWEST_FOR_ONEDNN = 24, 256  # below these its set-up costs more than it saves
_MOST_WEIGHTS_TO_ROUND = 400_000_000  # the copy then takes under 1 GB


def _has_onednn() -> bool:
    # Chosen by capability and not by timing, so that a seed always gives the same bits on one machine.
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()


def can_round(model: nn.Module) -> bool:
    """Whether a bfloat16 copy of the weights would be both fast and small."""
    native = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return native and sum(weight.numel() for weight in model.parameters()) <= _MOST_WEIGHTS_TO_ROUND


def _multiply(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.dtype == torch.bfloat16:
        output = F.linear(inputs.to(weight.dtype), weight).float()
        return output if bias is None else output.add_(bias)
    # torch sends float32 to MKL, which on AMD processors is slower than oneDNN.
    return F.linear(inputs.contiguous().to_mkldnn(), weight, bias).to_dense()


class _FrozenMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _multiply(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _multiply(gradient, ctx.weight.T, None), None, None


class FastLinear:
    """A linear layer's `forward` that can skip rows or outputs that nobody reads."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.onednn = _has_onednn()
        self.columns: Tensor | None = None  # [batch, n]: compute these tokens, and leave zeros elsewhere
        self.outputs: Tensor | None = None  # compute these outputs only
        self.rounded = False
        self._rounded_weight: Tensor | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        if self.columns is None or inputs.ndim != 3:
            return self._dense(inputs)
        columns = self.columns.to(inputs.device)
        rows = torch.arange(len(inputs), device=inputs.device).unsqueeze(1)
        # A column that is listed twice must count once, in the gradient too.
        needed = inputs.new_zeros(inputs.shape[:2], dtype=torch.bool).index_put_((rows, columns), torch.tensor(True))
        computed = self._dense(inputs[needed])
        return computed.new_zeros(*inputs.shape[:2], computed.shape[-1]).index_put((needed,), computed)

    def _dense(self, inputs: Tensor) -> Tensor:
        weight, bias = linear_weight(self.module), self.module.bias
        if self.outputs is not None:
            outputs = self.outputs.to(weight.device)
            return F.linear(inputs, weight[outputs], None if bias is None else bias[outputs])
        trained = weight.requires_grad or (bias is not None and bias.requires_grad)
        if trained or not inputs.is_cpu or inputs.dtype != torch.float32 or weight.dtype != torch.float32:
            return F.linear(inputs, weight, bias)
        if self.rounded:
            if self._rounded_weight is None:
                self._rounded_weight = weight.bfloat16()
            return _FrozenMatmul.apply(inputs, self._rounded_weight, bias)
        rows = inputs.numel() // inputs.shape[-1]
        if self.onednn and min(weight.shape) >= _NARROWEST_FOR_ONEDNN and rows >= _FEWEST_ROWS_FOR_ONEDNN:
            return _FrozenMatmul.apply(inputs, weight, bias)
        return F.linear(inputs, weight, bias)


def speed_up(view: nn.Module) -> dict[nn.Module, FastLinear]:
    """Give the view's plain linear layers a `FastLinear`. Wrapped, offloaded and quantised ones keep their own."""
    fast = {}
    for module in view.modules():
        plain = type(module) is nn.Linear or type(module).__name__ == "Conv1D"
        own_forward = getattr(module.forward, "__func__", None) is type(module).forward
        if plain and own_forward and type(module.weight) is nn.Parameter:
            vars(module)["forward"] = fast[module] = FastLinear(module)
        elif type(module).__name__ == "NewGELUActivation":  # the same function, in one kernel instead of eight
            vars(module)["forward"] = nn.GELU(approximate="tanh").forward
    return fast
