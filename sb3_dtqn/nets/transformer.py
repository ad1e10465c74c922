"""The one transformer: tokens, gated blocks, a read-out and dense layers. Extractors differ in their tokenizer."""

import warnings

import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_dtqn.compat.torch import accept_compiled_names
from sb3_dtqn.nets.block import GatedBlock, SelfAttention
from sb3_dtqn.nets.configs import BlockConfig
from sb3_dtqn.nets.readouts import hiding, make_dense
from sb3_dtqn.nets.relative import leading_bias


class Transformer(BaseFeaturesExtractor):
    """All that follows the tokenizer."""

    def _add_layers(
        self,
        config: BlockConfig,
        n_positions: int,
        readout: nn.Module,
        pooled: int,
        attention: type[nn.Module] | None = SelfAttention,
    ) -> None:
        """Call it once the tokenizer is assigned: a saved optimizer relies on the order of the parameters.

        :param n_positions: how many to learn; 0 for tokens that bring their own places
        """
        if n_positions:
            self.token_norm = nn.LayerNorm(config.width) if config.layer_norm else nn.Identity()
            self.positions = nn.Parameter(0.02 * th.randn(n_positions, config.width))
        shape = config.width, config.heads, config.ff_ratio * config.width
        self.blocks = nn.Sequential(
            *(GatedBlock(*shape, config.gate, config.dropout, attention) for _ in range(config.depth))
        )
        self.readout = readout
        accept_compiled_names(self)
        self.dense = make_dense(pooled, config.dense, config.layer_norm)

    def _features(
        self, tokens: th.Tensor, valid: th.Tensor | None = None, places: th.Tensor | None = None
    ) -> th.Tensor:
        """(batch, tokens, width) -> (batch, features)

        :param valid: (batch, tokens), false for padding
        :param places: each token's row of ``positions``, where tokens share rows
        """
        tokens = self.token_norm(tokens)
        positions = self.positions if places is None else self.positions[places]
        tokens = tokens + positions.to(tokens.dtype)  # or bfloat16 tokens would go on as float32
        bias = None if valid is None else hiding(valid, tokens.dtype)[:, None, None]
        for block in self.blocks:
            tokens = block(tokens, bias)
        return self.dense(self.readout(tokens, valid))

    def _relate(self, tokens: th.Tensor, valid: th.Tensor, places: th.Tensor, attending: int) -> th.Tensor:
        """The read-out of tokens that have places (batch, tokens, 2), under ``RelativeAttention``.

        :param attending: so many of the first tokens go on. The first block lets them attend to the rest too.
        """
        for block in self.blocks:
            tokens = block(tokens, leading_bias(valid, attending), places)
            valid, places = valid[:, :attending], places[:, :attending]
        return self.readout(tokens, valid)


def warn_if_one_token(n_tokens: int, config: BlockConfig, what: str, advice: str) -> None:
    if n_tokens == 1 and config.depth:
        warnings.warn(f"There is one token for {what}, so nothing attends to anything: {advice}", stacklevel=3)
