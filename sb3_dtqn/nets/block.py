"""The gated transformer block (appendix C of the paper)."""

from collections.abc import Callable
from typing import Any

import torch as th
from torch import nn
from torch.nn import functional as F


class SigmoidGate(nn.Module):
    """The paper's gate: ``x + Dropout(sigmoid(W [x; y] + b) * y)``."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.linear = nn.Linear(2 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: th.Tensor, y: th.Tensor) -> th.Tensor:
        return x + self.dropout(self.linear(th.cat([x, y], dim=-1)).sigmoid() * y)


class GRUGate(nn.Module):
    """The GRU gate of Parisotto et al. (arXiv 1910.06764)."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.reset_and_update = nn.Linear(2 * width, 2 * width, bias=False)
        self.candidate = nn.Linear(2 * width, width, bias=False)
        # Starts the gate nearly shut, so that a fresh block is close to the identity.
        self.update_bias = nn.Parameter(th.full((width,), 2.0))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: th.Tensor, y: th.Tensor) -> th.Tensor:
        y = self.dropout(y)
        reset, update = self.reset_and_update(th.cat([x, y], dim=-1)).chunk(2, dim=-1)
        update = (update - self.update_bias).sigmoid()
        candidate = self.candidate(th.cat([reset.sigmoid() * x, y], dim=-1)).tanh()
        return x + update * (candidate - x)


class Residual(nn.Module):
    """No gate: the plain transformer's ``x + Dropout(y)``."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: th.Tensor, y: th.Tensor) -> th.Tensor:
        return x + self.dropout(y)


GATES = {"sigmoid": SigmoidGate, "gru": GRUGate, "residual": Residual}


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def project(self, x: th.Tensor) -> list[th.Tensor]:
        """(batch, tokens, width) -> queries, keys and values, each (batch, heads, tokens, width / heads)"""
        return _split(self.qkv(x).unflatten(-1, (3, self.heads, -1)))

    def forward(self, x: th.Tensor, bias: th.Tensor | None = None) -> th.Tensor:
        parts = self.qkv(x).unflatten(-1, (3, self.heads, -1))  # (batch, tokens, 3, heads, width / heads)
        if parts.is_cpu and parts.dtype == th.bfloat16:
            mixed = _attend_in_bf16(parts, bias)
        else:
            query, key, value = _split(parts)
            mixed = F.scaled_dot_product_attention(query, key, value, bias)
        return self.out(mixed.transpose(1, 2).flatten(2))


def _split(parts: th.Tensor) -> list[th.Tensor]:
    return [part.transpose(1, 2) for part in parts.unbind(2)]


def _attend_in_bf16(parts: th.Tensor, bias: th.Tensor | None) -> th.Tensor:
    """Attention from matrix products: on a CPU, the fused kernel's backward pass is 6x slower in bf16 than float32."""
    batch, tokens, _, heads, size = parts.shape
    query, key, value = parts.permute(2, 0, 3, 1, 4).reshape(3, -1, tokens, size)
    logits = th.bmm(query, key.mT).mul_(size**-0.5)  # (batch * heads, queries, keys)
    if bias is not None:
        logits = logits + bias.expand(batch, heads, tokens, tokens).flatten(0, 1)
    # A row of a few dozen keys is too short to vectorise, so the softmax is taken over the transpose's columns.
    weights = logits.view(-1, tokens).T.softmax(dim=0).T.contiguous().view_as(logits)
    return th.bmm(weights, value).view(batch, heads, tokens, size)


class GatedBlock(nn.Module):
    """Attention, then a feed-forward net, each behind a gate.

    It maps (batch, tokens, width) to the same shape, unless a ``Scene`` lets only some of the tokens attend. It then
    returns only those.

    :param attention: builds the attention layer from ``(width, heads)``; None leaves only the feed-forward half
    """

    def __init__(
        self,
        width: int,
        heads: int,
        ff_width: int,
        gate: str = "sigmoid",
        dropout: float = 0.0,
        attention: Callable[[int, int], nn.Module] | None = SelfAttention,
    ) -> None:
        super().__init__()
        self.attends = attention is not None
        if attention is not None:
            self.attention_norm = nn.LayerNorm(width)
            self.attention = attention(width, heads)
            self.attention_gate = GATES[gate](width, dropout)
        self.ff_norm = nn.LayerNorm(width)
        self.ff = nn.Sequential(nn.Linear(width, ff_width), nn.ReLU(), nn.Linear(ff_width, width))
        self.ff_gate = GATES[gate](width, dropout)
        self.out_norm = nn.LayerNorm(width)

    def forward(self, x: th.Tensor, context: Any = None) -> th.Tensor:
        """``context`` goes to the attention. It is a bias for the logits, a ``Scene`` or ``Pairs``."""
        if self.attends:
            gathered = self.attention(self.attention_norm(x), context)
            x = self.attention_gate(x[:, : gathered.shape[1]] if hasattr(context, "attending") else x, gathered)
        x = self.ff_gate(x, self.ff(self.ff_norm(x)))
        return self.out_norm(x)
