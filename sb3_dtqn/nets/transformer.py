"""The transformer that the extractors share: tokenizers, gated blocks, a read-out and dense layers."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from torch.nn import functional as F

from sb3_dtqn.migrations.models import rename_weights
from sb3_dtqn.nets.block import GatedBlock, SelfAttention
from sb3_dtqn.nets.pairs import PairAttention, Pairs
from sb3_dtqn.nets.readouts import ByPart, hiding, make_dense, make_readout
from sb3_dtqn.nets.relative import RelativeAttention, Scene
from sb3_dtqn.nets.settings import Blocks, Layers, resolve
from sb3_dtqn.nets.tokens import Tokenizer, Tokens
from sb3_dtqn.sb3.torch import accept_compiled_names
from sb3_dtqn.spaces import check_tokens

WHOLE = "observation"  # the tokenizer's key when the observation isn't split by key


class Transformer(BaseFeaturesExtractor):
    """The base of the transformer extractors. A subclass names its tokenizer, and its presets override the defaults."""

    tokenizer: type[Tokenizer]
    presets: ClassVar[dict[str, dict[str, Any]]] = {"small": {}}
    layers: ClassVar[type[Blocks]] = Layers
    config: Any
    tokenizers: Any

    def __init__(self, observation_space: spaces.Space, size: str = "small", **overrides: Any) -> None:
        config, options = resolve(self.presets, size, overrides, self.layers, self.tokenizer.Options)
        tokenizers = self.make_tokenizers(observation_space, config.width, options)
        self.check(tokenizers, config, overrides)
        readout, pooled = self.make_readout(list(tokenizers.values()), config)
        super().__init__(observation_space, features_dim=[pooled, *config.dense][-1])
        self.size, self.config, self.keys = size, config, list(tokenizers)
        self.attending: int | None = getattr(config, "attending", None)

        # A saved optimizer relies on the order in which these are assigned.
        self.tokenizers = nn.ModuleList(tokenizers.values())
        self.n_positions = [each.learns_positions * (each.n_tokens if each.ordered else 1) for each in self.tokenizers]
        if any(self.n_positions):
            self.token_norm = nn.LayerNorm(config.width) if config.layer_norm else nn.Identity()
            self.positions = nn.Parameter(0.02 * th.randn(sum(self.n_positions), config.width))
        self.n_axes = max(each.n_axes for each in self.tokenizers)
        self.n_links = sum(each.n_links for each in self.tokenizers)
        self.has_pairs = any(each.learns_places or each.n_links for each in self.tokenizers)
        attention: Any = partial(RelativeAttention, axes=self.n_axes) if self.n_axes else SelfAttention
        if self.has_pairs:
            self.n_axes = max(self.n_axes, 1)
            attention = partial(PairAttention, axes=self.n_axes, channels=self.n_links)
        self.attends = config.depth > 0 and getattr(config, "attention", True)
        shape = config.width, config.heads, config.ff_ratio * config.width, config.gate, config.dropout
        self.blocks = nn.Sequential(
            *(GatedBlock(*shape, attention if self.attends else None) for _ in range(config.depth))
        )
        self.readout = readout
        self.dense = make_dense(pooled, config.dense, config.layer_norm)
        accept_compiled_names(self)
        self.register_load_state_dict_pre_hook(_accept_older_names)

    def make_tokenizers(self, space: spaces.Space, width: int, options: Any) -> dict[str, Tokenizer]:
        return {WHOLE: self.tokenizer(space, width, self.tokenizer.settle(space, options))}

    def check(self, tokenizers: dict[str, Tokenizer], config: Any, overrides: dict[str, Any]) -> None:
        n_tokens = sum(each.n_tokens for each in tokenizers.values())
        what = " and ".join(each.cut for each in tokenizers.values())
        check_tokens(f"The number of tokens for {what}", n_tokens, config.heads)
        if n_tokens == 1 and config.depth:
            warnings.warn(
                f"There is one token for {what}, so nothing attends to anything: cut it into more, or use "
                'GridDTQNExtractor for a board, RowDTQNExtractor for a table, or "AutoPolicy"',
                stacklevel=3,
            )

    @staticmethod
    def make_readout(tokenizers: list[Tokenizer], config: Any) -> tuple[nn.Module, int]:
        """Returns the read-out, and the number of features that it and the tokenizers' summaries give together."""
        n_summary, own = sum(each.n_summary for each in tokenizers), {each.readout for each in tokenizers}
        if config.readout == "flatten" and not all(each.ordered for each in tokenizers):
            raise ValueError(
                'readout="flatten" keeps the order of rows, which a set or a list forbids: leave out readout'
            )
        if config.readout or own == {"flatten"}:
            readout, pooled = make_readout(
                config.readout or "flatten", sum(t.n_tokens for t in tokenizers), config.width
            )
            return readout, pooled + n_summary
        readouts, sizes = zip(*(make_readout(t.readout, t.n_tokens, config.width) for t in tokenizers), strict=True)
        return ByPart(readouts), sum(sizes) + n_summary

    def tokenize(self, observations: Any) -> list[Tokens]:
        return [self.tokenizers[0](observations)]

    def encode(self, parts: list[Tokens]) -> tuple[th.Tensor, th.Tensor | None]:
        """All tokens after the blocks (batch, tokens, width), and which are present."""
        tokens, present, places = _joined(parts, self.n_axes)
        if any(self.n_positions):
            runs = zip(self.positions.split(self.n_positions), parts, strict=True)
            positions = (
                self.positions if len(parts) == 1 else th.cat([run.expand(p.values.shape[1:]) for run, p in runs])
            )
            tokens = self.token_norm(tokens)
            tokens = tokens + positions.to(tokens.dtype)  # or bfloat16 tokens would go on as float32
        if places is None:
            bias = self.attention_bias(present, tokens.dtype)
            for block in self.blocks:
                tokens = block(tokens, bias)
            return tokens, present
        assert present is not None
        if self.has_pairs:
            pairs = Pairs(present, places, _joined_links(parts) if self.n_links else None)
            for block in self.blocks:
                tokens = block(tokens, pairs)
            return tokens, present
        # Only the first `attending` tokens are kept after the first block, in which they attend to all the tokens.
        for block in self.blocks:
            tokens = block(tokens, Scene(places, present, self.attending))
            present, places = present[:, : self.attending], places[:, : self.attending]
        return tokens, present[:, : self.attending]

    def attention_bias(self, present: th.Tensor | None, dtype: th.dtype) -> th.Tensor | None:
        """What is added to the logits (batch, heads, query, key)."""
        return None if present is None else hiding(present, dtype)[:, None, None]

    def read(self, parts: list[Tokens], tokens: th.Tensor, present: th.Tensor | None) -> th.Tensor:
        """Applies the read-out and the dense layers to the encoded tokens, which gives (batch, features)."""
        lengths = [[part.values.shape[1] for part in parts]] if isinstance(self.readout, ByPart) else []
        pooled = [
            self.readout(tokens, present, *lengths),
            *(part.summary for part in parts if part.summary is not None),
        ]
        return self.dense(_side_by_side(pooled))

    def forward(self, observations: Any) -> th.Tensor:
        parts = self.tokenize(observations)
        return self.read(parts, *self.encode(parts))


def _side_by_side(tensors: list[th.Tensor]) -> th.Tensor:
    return tensors[0] if len(tensors) == 1 else th.cat(tensors, dim=1)


def _joined(parts: Sequence[Tokens], n_axes: int) -> tuple[th.Tensor, th.Tensor | None, th.Tensor | None]:
    """Concatenates the parts' values, presence and places. Tokens without a place are put at the origin."""
    present = places = None
    if n_axes or any(part.present is not None for part in parts):
        present = _side_by_side([th.ones_like(v[..., 0], dtype=th.bool) if p is None else p for v, p, *_ in parts])
    if n_axes:
        own = [values[..., :0].float() if at is None else at for values, _, at, *_ in parts]
        places = _side_by_side([at if at.shape[2] == n_axes else F.pad(at, (0, n_axes - at.shape[2])) for at in own])
    return _side_by_side([part.values for part in parts]), present, places


def _joined_links(parts: Sequence[Tokens]) -> th.Tensor:
    """Joins the parts' links as (batch, tokens, tokens, channels). Each graph has its own channels and tokens."""
    if len(parts) == 1 and parts[0].links is not None:
        return parts[0].links
    links, before, after = [], 0, sum(part.values.shape[1] for part in parts)
    for part in parts:
        after -= part.values.shape[1]
        if part.links is not None:
            links.append(F.pad(part.links, (0, 0, before, after, before, after)))
        before += part.values.shape[1]
    return th.cat(links, dim=-1)


def _accept_older_names(module: nn.Module, state: dict[str, th.Tensor], prefix: str, *_: object) -> None:
    rename_weights(state, module.state_dict(prefix=prefix))
