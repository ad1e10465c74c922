"""Extractors for what isn't a screen. Each takes ``(observation_space, size, **overrides)``."""

import warnings
from typing import Any, ClassVar

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_dtqn.compat.torch import accept_compiled_names
from sb3_dtqn.nets.configs import DictConfig, GridConfig, PartsConfig, RowConfig, VectorConfig, resolve
from sb3_dtqn.nets.parts import Part, make_part, vector_inputs
from sb3_dtqn.nets.readings import GridReading, Reading, read, read_keys, setting_names
from sb3_dtqn.nets.readouts import ByPart, make_dense, make_readout
from sb3_dtqn.nets.scaling import Standardised
from sb3_dtqn.nets.transformer import Transformer, warn_if_one_token
from sb3_dtqn.spaces import check_tokens

_WHOLE = "observation"  # the name of the one part of an observation that isn't a Dict


class PartsExtractor(Transformer):
    """The transformer on the tokens of one part, or of a part for each key."""

    presets: ClassVar[dict[str, PartsConfig]]
    kind: ClassVar[str]
    places: th.Tensor | None

    def __init__(self, observation_space: spaces.Space, size: str = "small", **overrides: Any) -> None:
        config = resolve(self.presets, size, overrides)
        readings = self.read(observation_space, config)
        by_key: Any = observation_space if isinstance(config, DictConfig) else {_WHOLE: observation_space}
        _show_guesses(by_key, readings, config)
        parts = [make_part(by_key[key], how, config.width, config.normalize_images) for key, how in readings.items()]
        n_tokens = sum(part.n_tokens for part in parts)
        what = " and ".join(how.describe(by_key[key]) for key, how in readings.items())
        check_tokens(f"The number of tokens for {what}", n_tokens, config.heads)
        warn_if_one_token(n_tokens, config, what, 'cut it into more, or use "AutoPolicy"')
        readout, pooled = _make_readout(config, parts)
        super().__init__(observation_space, features_dim=[pooled, *config.dense][-1])

        self.size, self.config, self.readings = size, config, readings
        self.parts = nn.ModuleList(parts)
        # The rows of a set share one position, which tells attention only which part they belong to.
        is_new = [part.ordered or token == 0 for part in parts for token in range(part.n_tokens)]
        self.register_buffer("places", None if all(is_new) else th.tensor(is_new).cumsum(0) - 1, persistent=False)
        self._add_layers(config, sum(is_new), readout, pooled)

    @classmethod
    def read(cls, space: spaces.Space, config: PartsConfig) -> dict[str, Reading]:
        stated = {name: getattr(config, name) for name in setting_names(cls.kind)}
        return {_WHOLE: read(space, {"kind": cls.kind, **stated})}

    def forward(self, observations: Any) -> th.Tensor:
        tokens, valid = self.parts[0](observations)
        return self._features(tokens, valid, self.places)


def _make_readout(config: PartsConfig, parts: list[Part]) -> tuple[nn.Module, int]:
    has_set = not all(part.ordered for part in parts)
    if has_set and config.readout == "flatten":
        raise ValueError('readout="flatten" keeps the order of rows, which ordered=False forbids: leave out readout')
    if config.readout or not has_set:
        return make_readout(config.readout or "flatten", sum(part.n_tokens for part in parts), config.width)
    each = [make_readout("flatten" if part.ordered else "attention", part.n_tokens, config.width) for part in parts]
    return ByPart([readout for readout, _ in each], [part.n_tokens for part in parts]), sum(size for _, size in each)


def _show_guesses(by_key: Any, readings: dict[str, Reading], config: PartsConfig) -> None:
    for key, reading in readings.items():
        stated = config.keys.get(key, {}) if isinstance(config, DictConfig) else vars(config)
        if isinstance(reading, GridReading) and reading.channel_axis is not None and stated.get("channel_axis") is None:
            where = f"keys={{{key!r}: dict(channel_axis=...)}}" if isinstance(config, DictConfig) else "channel_axis"
            warnings.warn(
                f"Guessing that {key} is {reading.describe(by_key[key])}: state it with {where}", stacklevel=3
            )


class GridDTQNExtractor(PartsExtractor):
    """A transformer for boards and symbolic grids: each token is a cell, or a small patch of a larger board.

    :param observation_space: a Box of shape (height, width), the same with an axis of channels, or a stack of those
    :param size: ``"small"``
    :param overrides: ``channel_axis``; ``codes``, whether the values are categories; ``patch_size`` and ``stride``,
        in cells; ``width``, ``depth``, ``heads`` and the other fields of :class:`GridConfig`
    """

    presets: ClassVar = {"small": GridConfig()}
    kind = "grid"


class RowDTQNExtractor(PartsExtractor):
    """A transformer for tables: each token is a row.

    :param observation_space: a Box of shape (rows, features)
    :param size: ``"small"``
    :param overrides: ``ordered=False`` for a set, whose order changes nothing; ``padding``, the number that fills
        a row to be ignored, or None; ``width``, ``depth``, ``heads`` and the other fields of :class:`RowConfig`
    """

    presets: ClassVar = {"small": RowConfig()}
    kind = "rows"


class DictDTQNExtractor(PartsExtractor):
    """One transformer on the tokens of every key: images, grids, tables, vectors and discrete values.

    :param observation_space: a Dict
    :param size: ``"small"``
    :param overrides: ``keys``, which may give any key its ``kind`` and that kind's settings, as in
        ``keys={"cars": dict(kind="rows", ordered=False)}``; ``width`` and the other fields of :class:`DictConfig`
    """

    presets: ClassVar = {"small": DictConfig()}

    @classmethod
    def read(cls, space: spaces.Space, config: PartsConfig) -> dict[str, Reading]:
        assert isinstance(config, DictConfig)
        return read_keys(space, config.keys)

    def forward(self, observations: Any) -> th.Tensor:
        each = [part(observations[key]) for key, part in zip(self.readings, self.parts, strict=True)]
        valid = None
        if any(mask is not None for _, mask in each):
            masks = [th.ones_like(part[..., 0], dtype=th.bool) if mask is None else mask for part, mask in each]
            valid = th.cat(masks, dim=1)
        return self._features(th.cat([tokens for tokens, _ in each], dim=1), valid, self.places)


class VectorExtractor(BaseFeaturesExtractor):
    """The plain network: standardised numbers, then dense layers with layer norm.

    :param observation_space: a Box, Discrete, MultiDiscrete or MultiBinary space
    :param size: ``"small"``
    :param overrides: ``dense``, ``features_dim``, ``layer_norm`` and ``dropout``. ``depth=0`` changes nothing.
    """

    presets: ClassVar = {"small": VectorConfig()}

    def __init__(self, observation_space: spaces.Space, size: str = "small", **overrides: Any) -> None:
        config = resolve(self.presets, size, overrides)
        read(observation_space, {"kind": "vector"})
        super().__init__(observation_space, features_dim=config.dense[-1])
        self.size, chosen = size, vector_inputs(observation_space, config.standardise)
        self.dense = Standardised(make_dense(len(chosen), config.dense, config.layer_norm), chosen)
        self.dropout = nn.Dropout(config.dropout)
        accept_compiled_names(self)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.dropout(self.dense(observations.reshape(observations.shape[0], -1).float()))
