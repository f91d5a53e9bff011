"""How far outputs lie from a target. Each is quadratic in a small change, and removes the last dimension."""

from collections.abc import Callable

from torch import Tensor

Distance = Callable[[Tensor, Tensor], Tensor]


def squared_distance(target: Tensor, outputs: Tensor) -> Tensor:
    return (target - outputs).square().mean(dim=-1)


def divergence(target_logprobs: Tensor, logprobs: Tensor) -> Tensor:
    """KL(target, model), in nats."""
    return (target_logprobs.exp() * (target_logprobs - logprobs)).sum(dim=-1)


def logit_divergence(target: Tensor, logits: Tensor) -> Tensor:
    """The same, for logits that need not be normalised."""
    return divergence(target.log_softmax(dim=-1), logits.log_softmax(dim=-1))
