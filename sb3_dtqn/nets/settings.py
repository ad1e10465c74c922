"""The settings of a network's layers, and how an extractor's overrides are applied. Tokenizers have their own."""

import warnings
from collections.abc import Mapping
from typing import Any, Literal, Self, cast

from pydantic import model_validator

from sb3_dtqn.checks import check_choice, check_count, check_limit
from sb3_dtqn.nets.limits import MAX_DEPTH, WEIGHT_BYTES, check_weights
from sb3_dtqn.typed import Count, Flag, Fraction, Natural, Settings, Widths


class Dense(Settings):
    dense: Widths = (256,)
    """The widths of the final layers."""
    layer_norm: Flag = True
    """Whether LayerNorm follows the tokenizer and each dense layer."""
    dropout: Fraction = 0.0
    """The share of values that training drops."""


class Blocks(Dense):
    width: Count = 64
    """The length of a token's vector."""
    depth: Natural = 1
    """The number of blocks. With 0, the tokens don't attend to each other."""
    heads: Count = 2
    """The number of attention heads."""
    ff_ratio: Count = 2
    """The feed-forward layer's width over `width`."""
    gate: Literal["sigmoid", "gru", "residual"] = "sigmoid"
    """How a layer's output joins its input: the paper's `"sigmoid"`, `"gru"` (arXiv 1910.06764), or `"residual"`."""

    @model_validator(mode="after")
    def _can_be_built(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        weights = self.depth * (4 + 2 * self.ff_ratio + {"sigmoid": 4, "gru": 12}.get(self.gate, 0)) * self.width**2
        check_limit("depth", self.depth, MAX_DEPTH, WEIGHT_BYTES * weights)
        check_weights(f"width={self.width}, depth={self.depth} and ff_ratio={self.ff_ratio}", weights)
        return self


class Layers(Blocks):
    readout: Literal["flatten", "attention", "mean", "set"] | None = None
    """How the tokens become one vector. `"flatten"` keeps them side by side, `"attention"` weighs them by a learned
    query, `"mean"` averages them, and `"set"` joins the largest value of each feature to four attention-weighted means.
    By default, tokens that have a fixed order, such as the cells of a grid, are flattened, and others are pooled."""
    attention: Flag = True
    """Without it, a block keeps only its feed-forward half."""


def resolve(
    presets: Mapping[str, Mapping[str, Any]], size: str, overrides: Mapping[str, Any], *kinds: type[Settings]
) -> list[Any]:
    """Builds an instance of each settings class in ``kinds``, from the preset for ``size`` and the user's overrides.

    ``features_dim``, which SB3's extractors also take, replaces the preset's last dense width. If the user gives
    ``dense`` too, ``features_dim`` is appended to it, unless it is already the last width.
    """
    check_choice("size", size, presets)
    known = sorted({"features_dim"}.union(*(kind.model_fields for kind in kinds)))
    if unknown := sorted(set(overrides) - set(known)):
        raise ValueError(f"This extractor has no setting {', '.join(unknown)}. It takes: size, {', '.join(known)}")
    layers, *others = (cast(Any, kind)(**kind.among({**presets[size], **overrides})) for kind in kinds)
    if (features_dim := overrides.get("features_dim")) is not None:
        check_count("features_dim", features_dim)
        replaces = "dense" not in overrides or features_dim in layers.dense[-1:]
        layers = layers.but(dense=(*(layers.dense[:-1] if replaces else layers.dense), features_dim))
    return [layers, *others]


def warn_if_idle(overrides: Mapping[str, Any], reason: str, *names: str) -> None:
    """Warns of overrides that have no effect. A preset's values get no warning, since a preset serves every space."""
    for name in names:
        if name in overrides and overrides[name] != (1 if name == "motion_gain" else False):
            warnings.warn(f"{name}={overrides[name]!r} has no effect {reason}", stacklevel=3)
