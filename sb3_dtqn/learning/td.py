"""TD targets and losses, as pure functions of per-sample tensors."""

from collections.abc import Callable

import torch as th
from torch.nn import functional as F


def td_targets(
    rewards: th.Tensor,
    dones: th.Tensor,
    discounts: th.Tensor | float,
    next_q: th.Tensor,
    selector_q: th.Tensor | None = None,
    terminal_value: float = 0.0,
) -> th.Tensor:
    """The return to learn, of shape (batch, 1) like the first three arguments.

    :param next_q: the target network's values of the next state, (batch, actions)
    :param selector_q: for double Q-learning, the values that choose the action to bootstrap from
    :param terminal_value: what to bootstrap from where the episode has ended
    """
    chosen = (next_q if selector_q is None else selector_q).argmax(dim=-1, keepdim=True)
    return rewards + discounts * ((1 - dones) * next_q.gather(-1, chosen) + dones * terminal_value)


def huber(errors: th.Tensor) -> th.Tensor:
    return F.smooth_l1_loss(errors, th.zeros_like(errors), reduction="none")


LOSSES: dict[str, Callable[[th.Tensor], th.Tensor]] = {"huber": huber, "mse": th.square}


def hl_gauss(logits: th.Tensor, targets: th.Tensor, bin_edges: th.Tensor) -> th.Tensor:
    """Cross-entropy to a Gaussian around each target, cut into bins (Farebrother et al., arXiv 2403.03950).

    :param logits: (batch, bins)
    :param targets: (batch, 1); one outside the bins counts as the nearest edge
    :param bin_edges: (bins + 1,), evenly spaced
    """
    sigma = 0.75 * (bin_edges[1] - bin_edges[0])
    below = th.special.ndtr((bin_edges - targets.clamp(bin_edges[0], bin_edges[-1])) / sigma)
    probabilities = below.diff() / (below[..., -1:] - below[..., :1])
    return -(probabilities * logits.log_softmax(dim=-1)).sum(dim=-1)
