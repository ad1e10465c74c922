"""The transformer behind a tokenizer of the user's own."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, ClassVar

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import preprocess_obs
from torch import nn

from sb3_dtqn.nets.configs import TokenConfig, resolve
from sb3_dtqn.nets.readouts import make_readout
from sb3_dtqn.nets.transformer import Transformer, warn_if_one_token
from sb3_dtqn.spaces import check_tokens


class TokenDTQNExtractor(Transformer):
    """A transformer on tokens that you make.

    :param observation_space: any space that SB3 takes
    :param tokenizer: called with the space and ``width``, it gives a module that turns a batch of observations,
        as SB3 has prepared them, into (batch, tokens, width). The number of tokens must not vary.
    :param size: ``"small"``
    :param overrides: ``width``, ``depth``, ``heads``, ``readout`` and the other fields of :class:`TokenConfig`
    """

    presets: ClassVar = {"small": TokenConfig()}

    def __init__(
        self,
        observation_space: spaces.Space,
        tokenizer: Callable[[spaces.Space, int], nn.Module],
        size: str = "small",
        **overrides: Any,
    ) -> None:
        config = resolve(self.presets, size, overrides)
        module = tokenizer(observation_space, config.width)
        with th.no_grad():  # on copies, so that neither the space's generator nor any statistics move
            shape = deepcopy(module).eval()(_batch_of_one(deepcopy(observation_space))).shape
        if len(shape) != 3 or shape[::2] != (1, config.width):
            raise ValueError(
                f"A tokenizer must give (batch, tokens, width), here (1, tokens, {config.width}), not {tuple(shape)}"
            )
        check_tokens("The tokenizer's number of tokens", shape[1], config.heads)
        warn_if_one_token(shape[1], config, "each observation", "cut it into more")
        readout, pooled = make_readout(config.readout, shape[1], config.width)
        super().__init__(observation_space, features_dim=[pooled, *config.dense][-1])
        self.size, self.config, self.tokenizer = size, config, module
        self._add_layers(config, shape[1], readout, pooled)

    def forward(self, observations: Any) -> th.Tensor:
        return self._features(self.tokenizer(observations))


def _batch_of_one(space: spaces.Space) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _batch_of_one(part) for key, part in space.items()}
    return preprocess_obs(th.as_tensor(space.sample() - getattr(space, "start", 0))[None], space)
