"""From tokens to a feature vector."""

from collections.abc import Sequence

import torch as th
from torch import nn

from sb3_dtqn.nets.limits import check_weights, dense_weights

READOUTS = ("flatten", "attention", "mean")


class AttentionPool(nn.Module):
    """One learned query scores the tokens; the result is their softmax-weighted sum."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Parameter(0.02 * th.randn(width, 1))

    def weights(self, tokens: th.Tensor) -> th.Tensor:
        return (tokens @ self.query).softmax(dim=1)  # (batch, tokens, 1)

    def forward(self, tokens: th.Tensor) -> th.Tensor:
        return (self.weights(tokens) * tokens).sum(dim=1)


class MeanPool(nn.Module):
    def forward(self, tokens: th.Tensor) -> th.Tensor:
        return tokens.mean(dim=1)


def make_readout(kind: str, n_tokens: int, width: int) -> tuple[nn.Module, int]:
    """The module that maps (batch, tokens, width) to (batch, features), and the number of features."""
    if kind == "flatten":
        return nn.Flatten(), n_tokens * width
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
