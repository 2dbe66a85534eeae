"""Gives the peer Gesso's matrix products on a CPU: oneDNN's or Gesso's own, wherever they are faster than MKL's."""

import time
from collections.abc import Callable
from typing import Any

import torch

from tools.programs import PRODUCT_OP

Product = Callable[[Any, Any, Any], Any]


def by_onednn(x: Any, weight: Any, bias: Any) -> Any:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


chosen: dict[tuple[Any, ...], Product] = {}


def product(tokens: Any, weight: Any, bias: Any) -> Any:
    """By whichever library was faster when these shapes first came, which is in a step that is not timed."""

    def seconds(candidate: Product) -> float:
        start = time.perf_counter()
        candidate(x, weight, bias)
        return time.perf_counter() - start

    x = tokens.reshape(-1, tokens.shape[-1])
    key = (x.shape, weight.shape, weight.stride())
    if key not in chosen:
        candidates: list[Product] = [torch.nn.functional.linear, by_onednn]
        if torch.ops.gesso.suits_cpu_product(x, weight):
            candidates.append(torch.ops.gesso.cpu_product)
        chosen[key] = min(candidates * 3, key=seconds)
    return torch.ops.aten._unsafe_view(chosen[key](x, weight, bias), (*tokens.shape[:-1], len(weight)))


class FrozenLinear(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: Any, weight: Any, bias: Any) -> Any:
        context.save_for_backward(weight)
        return product(x, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, None, None]:
        return product(gradient, context.saved_tensors[0].t(), None), None, None


def use_faster_library(network: Any) -> None:
    torch.ops.load_library(PRODUCT_OP)
    for layer in network.modules():
        if isinstance(layer, torch.nn.Linear) and not layer.weight.requires_grad:
            layer.forward = lambda x, own=layer: FrozenLinear.apply(x, own.weight, own.bias)
