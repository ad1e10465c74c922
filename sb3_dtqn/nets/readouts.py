"""From tokens to a feature vector."""

from collections.abc import Sequence
from typing import Any

import torch as th
from torch import nn

from sb3_dtqn.nets.limits import check_weights, dense_weights
from sb3_dtqn.sb3.torch import largest_over_tokens, short_softmax

_POOLS = 4
_BELOW_ALL = -9.0  # below any value in a normalised token; it stands in for the maximum when there are no tokens


def hiding(valid: th.Tensor, dtype: th.dtype) -> th.Tensor:
    """A bias for logits that makes a softmax ignore padding. It is finite, or a row of only padding would give NaN."""
    return th.where(valid, 0.0, -1e9).to(dtype)


def _without_padding(tokens: th.Tensor, valid: th.Tensor | None) -> th.Tensor:
    return tokens if valid is None else tokens * valid[..., None]


def _largest(tokens: th.Tensor, valid: th.Tensor) -> th.Tensor:
    return largest_over_tokens(tokens + hiding(valid, tokens.dtype)[..., None]).clamp(min=_BELOW_ALL) - 1


class Flatten(nn.Module):
    """Concatenates the tokens (batch, tokens, width). In every read-out, ``valid`` (batch, tokens) masks padding."""

    def forward(self, tokens: th.Tensor, valid: th.Tensor | None = None) -> th.Tensor:
        return _without_padding(tokens, valid).flatten(1)


class AttentionPool(nn.Module):
    """One learned query scores the tokens; the result is their softmax-weighted sum."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Parameter(0.02 * th.randn(width, 1))

    def weights(self, tokens: th.Tensor, valid: th.Tensor | None = None) -> th.Tensor:
        logits = tokens @ self.query  # (batch, tokens, 1)
        if valid is not None:
            logits = logits + hiding(valid, logits.dtype)[..., None]
        return _without_padding(logits.softmax(dim=1), valid)

    def forward(self, tokens: th.Tensor, valid: th.Tensor | None = None) -> th.Tensor:
        return (self.weights(tokens, valid) * tokens).sum(dim=1)


class MeanPool(nn.Module):
    def forward(self, tokens: th.Tensor, valid: th.Tensor | None = None) -> th.Tensor:
        if valid is None:
            return tokens.mean(dim=1)
        return _without_padding(tokens, valid).sum(dim=1) / valid.sum(dim=1, keepdim=True).clamp(min=1)


class SetPool(nn.Module):
    """Concatenates several attention pools and each feature's maximum, which a crowd of tokens can't dilute."""

    def __init__(self, width: int, pools: int = _POOLS) -> None:
        super().__init__()
        self.scores = nn.Linear(width, pools, bias=False)
        self.scores.weight.data *= 0.3

    def weights(self, tokens: th.Tensor, valid: th.Tensor) -> th.Tensor:
        """(batch, pools, tokens)"""
        return short_softmax(2 * self.scores(tokens).mT + hiding(valid, tokens.dtype)[:, None]) * valid[:, None]

    def forward(self, tokens: th.Tensor, valid: th.Tensor | None = None) -> th.Tensor:
        valid = th.ones_like(tokens[..., 0], dtype=th.bool) if valid is None else valid
        return th.cat([_largest(tokens, valid), (self.weights(tokens, valid) @ tokens).flatten(1)], dim=1)


class MaxAndMeanPool(MeanPool):
    """``SetPool`` without attention."""

    def forward(self, tokens: th.Tensor, valid: th.Tensor | None = None) -> th.Tensor:
        valid = th.ones_like(tokens[..., 0], dtype=th.bool) if valid is None else valid
        return th.cat([_largest(tokens, valid), super().forward(tokens, valid)], dim=1)


class ByPart(nn.Module):
    """Applies a separate read-out to each part's tokens, and concatenates the results."""

    def __init__(self, readouts: Sequence[nn.Module]) -> None:
        super().__init__()
        self.readouts = nn.ModuleList(readouts)

    def split(self, tokens: th.Tensor, valid: th.Tensor | None, lengths: list[int]) -> list[tuple[Any, ...]]:
        masks = [None] * len(lengths) if valid is None else valid.split(lengths, dim=1)
        return list(zip(self.readouts, tokens.split(lengths, dim=1), masks, strict=True))

    def forward(self, tokens: th.Tensor, valid: th.Tensor | None, lengths: list[int]) -> th.Tensor:
        return th.cat([readout(part, mask) for readout, part, mask in self.split(tokens, valid, lengths)], dim=1)


def make_readout(kind: str, n_tokens: int, width: int) -> tuple[nn.Module, int]:
    """The module that maps (batch, tokens, width) to (batch, features), and the number of features."""
    if kind == "flatten":
        return Flatten(), n_tokens * width
    if kind == "set":
        return SetPool(width), (1 + _POOLS) * width
    return (AttentionPool(width) if kind == "attention" else MeanPool()), width


def make_dense(features: int, widths: Sequence[int], layer_norm: bool) -> nn.Sequential:
    settings = f"dense={list(widths)} (its last width is features_dim) on {features:,} features"
    check_weights(settings, dense_weights([features, *widths]))
    layers = nn.Sequential()
    for width in widths:
        layers.append(nn.Linear(features, width))
        if layer_norm:
            layers.append(nn.LayerNorm(width))
        layers.append(nn.ReLU())
        features = width
    return layers
