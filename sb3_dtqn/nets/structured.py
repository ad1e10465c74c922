"""Extractors for observations other than screens. Each takes ``(observation_space, size, **overrides)``."""

import warnings
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch as th
from gymnasium import spaces
from pydantic import Field
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_dtqn.checks import check_choice
from sb3_dtqn.nets.graphs import MatrixTokenizer, describes_nodes
from sb3_dtqn.nets.grids import GridTokenizer
from sb3_dtqn.nets.kinds import KINDS, Reading, read, read_keys
from sb3_dtqn.nets.readouts import make_dense
from sb3_dtqn.nets.rows import RowTokenizer, vector_inputs
from sb3_dtqn.nets.scaling import NumberOptions, Standardised, Waves
from sb3_dtqn.nets.settings import Dense, resolve
from sb3_dtqn.nets.tokens import PartOptions, Tokenizer, Tokens
from sb3_dtqn.nets.transformer import WHOLE, Transformer
from sb3_dtqn.sb3.torch import accept_compiled_names
from sb3_dtqn.spaces import as_box
from sb3_dtqn.typed import Keywords, Natural, Widths


class _Narrow(Transformer):
    """A narrow preset. These environments step quickly, so the time that updates take limits the speed of learning."""

    presets: ClassVar = {"small": dict(width=32, dense=(128,))}


def _show_guess(key: str, reading: Reading, stated: int | None, where: str) -> None:
    if reading.kind == "grid" and reading.options.channel_axis is not None and stated is None:
        warnings.warn(f"Guessing that {key} is {reading.describe()}: state it with {where}", stacklevel=4)


class GridDTQNExtractor(_Narrow):
    """A transformer for boards and symbolic grids: each token is a cell, or a small patch of a larger board.

    :param observation_space: a Box of shape (height, width), the same with an axis of channels, or a stack of those
    :param size: ``"small"``
    :param overrides: ``channel_axis``; ``codes``, whether the values are categories; ``patch_size`` and ``stride``,
        in cells; ``width``, ``depth``, ``heads`` and the others in docs/reference.md
    """

    tokenizer = GridTokenizer

    def make_tokenizers(self, space: spaces.Space, width: int, options: Any) -> dict[str, Tokenizer]:
        reading = read(space, {"kind": "grid", **options.given})
        _show_guess(WHOLE, reading, options.channel_axis, "channel_axis")
        return {WHOLE: reading.build(width)}


class RowDTQNExtractor(_Narrow):
    """A transformer for tables: each token is a row.

    :param observation_space: a Box of shape (rows, features)
    :param size: ``"small"``
    :param overrides: ``ordered=False`` for a set, whose order changes nothing; ``padding``, the number that fills
        a row to be ignored, or None; ``width``, ``depth``, ``heads`` and the others in docs/reference.md
    """

    tokenizer = RowTokenizer


class _ByKey(Tokenizer):
    class Options(PartOptions):
        keys: Annotated[Mapping[str, Keywords], 'settings by key, such as {"cars": {"kind": "rows"}}'] = {}
        """The `kind` of any key, and the settings of that kind."""


class DictDTQNExtractor(_Narrow):
    """One transformer on the tokens of every key: images, grids, tables, lists, vectors and discrete values.

    :param observation_space: a Dict
    :param size: ``"small"``
    :param overrides: ``keys``, which may give any key its ``kind`` and that kind's settings, as in
        ``keys={"cars": dict(kind="rows", ordered=False)}``; ``width`` and the others in docs/reference.md
    """

    tokenizer = _ByKey

    def make_tokenizers(self, space: spaces.Space, width: int, options: Any) -> dict[str, Tokenizer]:
        readings = read_keys(space, options.keys, normalize_images=options.normalize_images)
        for key, reading in readings.items():
            stated = options.keys.get(key, {}).get("channel_axis")
            _show_guess(key, reading, stated, f"keys={{{key!r}: dict(channel_axis=...)}}")
        return {key: _build(reading, readings, width) for key, reading in readings.items()}

    def tokenize(self, observations: Any) -> list[Tokens]:
        return [
            each(observations[key], *(observations[other] for other in getattr(each, "node_keys", ())))
            for key, each in zip(self.keys, self.tokenizers, strict=True)
        ]


def _build(reading: Reading, readings: Mapping[str, Reading], width: int) -> Tokenizer:
    """Builds a key's tokenizer. A matrix also takes its nodes' features from other keys."""
    if reading.kind != "matrix":
        return reading.build(width)
    n_nodes, numbers = as_box(reading.space).shape[0], 0
    for key in reading.options.nodes:
        check_choice("nodes", key, readings)
        if not describes_nodes(readings[key].space, n_nodes):
            raise ValueError(f"nodes names {key!r}, but {readings[key].space} has no row for each of {n_nodes} nodes")
        numbers += spaces.flatdim(readings[key].space) // n_nodes
    return MatrixTokenizer(reading.space, width, reading.options, numbers)


class _Own(Tokenizer):
    """Wraps a user's tokenizer module, and runs it on one sample observation to find the shapes of its outputs."""

    def __init__(self, make: Callable[[spaces.Space, int], nn.Module], space: spaces.Space, width: int) -> None:
        super().__init__()
        self.module = make(space, width)
        with th.no_grad():  # on copies, so that the space's random generator and any running statistics don't change
            values, _, places, summary, links = deepcopy(self).eval()(_batch_of_one(deepcopy(space)))
        if values.ndim != 3 or values.shape[::2] != (1, width):
            raise ValueError(
                f"A tokenizer must give (batch, tokens, width), here (1, tokens, {width}), not {tuple(values.shape)}"
            )
        self.layout = (values.shape[1],)
        sizes = (0 if each is None else each.shape[-1] for each in (places, summary, links))
        self.n_axes, self.n_summary, self.n_links = sizes

    def forward(self, observations: Any) -> Tokens:
        tokens = self.module(observations)
        return tokens if isinstance(tokens, Tokens) else Tokens(tokens)


def _batch_of_one(space: spaces.Space) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _batch_of_one(part) for key, part in space.items()}
    return preprocess_obs(th.as_tensor(space.sample() - getattr(space, "start", 0))[None], space)


class TokenDTQNExtractor(_Narrow):
    """A transformer on tokens that you make.

    :param observation_space: any space that SB3 takes
    :param tokenizer: is called with the space and ``width``, and returns a module. That module turns a batch of
        observations, as SB3 has preprocessed them, into (batch, tokens, width) or ``Tokens``, with a fixed number of
        tokens.
        The name of a kind of token, such as ``"rows"``, stands for our tokenizer of that kind.
    :param size: ``"small"``
    :param overrides: ``width``, ``depth``, ``heads``, ``readout`` and the others in docs/reference.md
    """

    def __init__(self, observation_space: spaces.Space, tokenizer: Any, size: str = "small", **overrides: Any) -> None:
        if isinstance(tokenizer, str):
            check_choice("tokenizer", tokenizer, KINDS)
            vars(self)["tokenizer"] = KINDS[tokenizer]
        else:
            vars(self).update(tokenizer=_Own, make=tokenizer)
        super().__init__(observation_space, size, **overrides)

    def make_tokenizers(self, space: spaces.Space, width: int, options: Any) -> dict[str, Tokenizer]:
        if self.tokenizer is _Own:
            return {WHOLE: _Own(vars(self).pop("make"), space, width)}
        return super().make_tokenizers(space, width, options)


class VectorSettings(NumberOptions, Dense):
    dense: Annotated[Widths, Field(min_length=1), "a list of at least one width"] = (128, 128)
    depth: Annotated[Literal[0], "0, since a vector's network has no attention: set dense instead"] = 0
    octaves: Natural = 0
    """For a vector: each whole number is also shown as this many pairs of a sine and a cosine, with periods of 3, 6, 12
    and so on."""


class VectorExtractor(BaseFeaturesExtractor):
    """The plain network: standardised numbers, then dense layers with layer norm.

    :param observation_space: a Box, Discrete, MultiDiscrete or MultiBinary space
    :param size: ``"small"``
    :param overrides: ``dense``, ``features_dim``, ``layer_norm``, ``dropout``, ``standardise`` and ``octaves``.
        It takes ``depth=0`` too, so that this means "without attention" for every network that AutoPolicy may choose.
    """

    def __init__(self, observation_space: spaces.Space, size: str = "small", **overrides: Any) -> None:
        (config,) = resolve({"small": {}}, size, overrides, VectorSettings)
        read(observation_space, {"kind": "vector"})
        super().__init__(observation_space, features_dim=config.dense[-1])
        self.size, chosen = size, vector_inputs(observation_space, config.standardise)
        self.waves = Waves(config.octaves) if config.octaves else nn.Identity()
        chosen = np.pad(chosen, (0, 2 * config.octaves * len(chosen)))
        self.dense = Standardised(make_dense(len(chosen), config.dense, config.layer_norm), chosen)
        self.dropout = nn.Dropout(config.dropout)
        accept_compiled_names(self)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.dropout(self.dense(self.waves(observations.reshape(observations.shape[0], -1).float())))
