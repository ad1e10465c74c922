"""The paper's four networks, as SB3 feature extractors. Each takes ``(observation_space, size, **overrides)``."""

from functools import partial
from math import prod
from typing import Any, ClassVar

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_dtqn.compat.torch import accept_compiled_names
from sb3_dtqn.nets.configs import DCQNConfig, PatchConfig, ProjectionConfig, TransformerConfig, resolve, warn_if_idle
from sb3_dtqn.nets.frames import Frames
from sb3_dtqn.nets.readouts import make_dense, make_readout
from sb3_dtqn.nets.tokenizers import PatchTokenizer, ProjectionTokenizer, Shape, make_stem
from sb3_dtqn.nets.transformer import Transformer, warn_if_one_token
from sb3_dtqn.spaces import check_tokens

_PAPER: dict[str, Any] = dict(layer_norm=False, centre_pixels=True)
_NATURE_STEM = ((32, 8, 4), (64, 4, 2), (64, 3, 1))


def _make_tokenizer(shape: Shape, config: TransformerConfig) -> PatchTokenizer | ProjectionTokenizer:
    if isinstance(config, ProjectionConfig):
        return ProjectionTokenizer(shape, config.width, config.standardise)
    assert isinstance(config, PatchConfig)
    patch = (config.width, config.patch_size, config.patch_size)
    return PatchTokenizer(shape, patch, config.stem, config.per_frame, config.motion_gain, config.pad)


class TransformerExtractor(Transformer):
    """The transformer on images. The architectures differ only in their presets."""

    presets: ClassVar[dict[str, TransformerConfig]]

    def __init__(self, observation_space: spaces.Space, size: str = "small", **overrides: Any) -> None:
        config = resolve(self.presets, size, overrides)
        frames = Frames(observation_space, config.centre_pixels)
        warn_if_idle(config, overrides, frames.shape[0])
        tokenizer = _make_tokenizer(frames.shape, config)
        cut = f"patch_size={config.patch_size}" if isinstance(config, PatchConfig) else "one token a plane"
        check_tokens(f"The number of tokens for {cut} on {frames.shape} images", tokenizer.n_tokens, config.heads)
        advice = "lower patch_size" if isinstance(config, PatchConfig) else "stack frames"
        advice += ', or use GridDTQNExtractor for a board, RowDTQNExtractor for a table, or "AutoPolicy"'
        warn_if_one_token(tokenizer.n_tokens, config, f"{frames.shape} images", advice)
        readout, pooled = make_readout(config.readout, tokenizer.n_tokens, config.width)
        super().__init__(observation_space, features_dim=[pooled, *config.dense][-1])

        self.size, self.config = size, config
        self.frames, self.tokenizer = frames, tokenizer
        self._add_layers(config, tokenizer.n_tokens, readout, pooled)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self._features(self.tokenizer(self.frames(observations)))

    @property
    def takes_bytes(self) -> bool:
        """Whether ``forward_bytes`` can stand in for ``forward``."""
        plain = type(self).forward is TransformerExtractor.forward and not (
            self.frames.centre or self.frames.channels_last
        )
        return plain and getattr(self.tokenizer, "nested", None) is not None

    def forward_bytes(self, pixels: th.Tensor) -> th.Tensor:
        """As ``forward(pixels / 255)`` under a CPU's bfloat16 autocast, and much faster."""
        return self._features(self.tokenizer.forward_bytes(self.frames.planes(pixels)))  # type: ignore[operator]


class DTQNExtractor(TransformerExtractor):
    """A vision transformer: each token is a linear map of one patch of pixels.

    :param observation_space: grey or colour images of any size, single or stacked
    :param size: ``"small"`` (trains on a laptop) or ``"paper"``
    :param overrides: ``width``, ``depth``, ``heads``, ``patch_size``, ``dropout``, ``gate``, ``readout``
        and the other fields of :class:`PatchConfig`
    """

    presets: ClassVar = {
        "small": PatchConfig(patch_size=14, motion_gain=8.0),
        "paper": PatchConfig(
            patch_size=16,
            per_frame=True,
            pad=False,
            width=512,
            depth=3,
            heads=16,
            ff_ratio=4,
            dense=(512, 128, 256),
            dropout=0.1,
            **_PAPER,
        ),
    }


class ProjectionDTQNExtractor(TransformerExtractor):
    """The paper's "Efficient Attention" model: each token is a linear map of one whole frame.

    :param observation_space: grey or colour images of any size, single or stacked
    :param size: ``"small"`` (trains on a laptop) or ``"paper"``
    :param overrides: ``width``, ``depth``, ``heads``, ``dropout``, ``gate``, ``readout``
        and the other fields of :class:`ProjectionConfig`
    """

    presets: ClassVar = {
        "small": ProjectionConfig(width=96, depth=2, heads=4, readout="attention"),
        "paper": ProjectionConfig(
            width=512, depth=8, heads=4, ff_ratio=4, readout="attention", dense=(1024, 512), dropout=0.1, **_PAPER
        ),
    }


class ConvDTQNExtractor(TransformerExtractor):
    """A transformer behind a convolutional stem: each token is one cell of a feature map.

    :param observation_space: grey or colour images of any size, single or stacked
    :param size: ``"small"`` (trains on a laptop) or ``"paper"``
    :param overrides: as for :class:`DTQNExtractor`; ``patch_size`` counts cells of the stem's output
    """

    presets: ClassVar = {
        "small": PatchConfig(stem=((32, 6, 6),), patch_size=3, motion_gain=8.0),
        "paper": PatchConfig(
            stem=_NATURE_STEM,
            patch_size=1,
            width=1024,
            depth=3,
            heads=16,
            readout="attention",
            dense=(512,),
            dropout=0.1,
            **_PAPER,
        ),
    }


class DCQNExtractor(BaseFeaturesExtractor):
    """The paper's CNN: three normalised convolutions, then dense layers.

    :param observation_space: grey or colour images of any size, single or stacked
    :param size: ``"small"`` (trains on a laptop) or ``"paper"``
    :param overrides: ``stem``, ``dense``, ``features_dim``, ``dropout`` and the other fields of :class:`DCQNConfig`
    """

    presets: ClassVar = {
        "small": DCQNConfig(stem=_NATURE_STEM, dense=(256, 256), motion_gain=8.0),
        "paper": DCQNConfig(stem=((64, 8, 4), (128, 4, 2), (256, 2, 1)), dense=(2048, 1024), batch_norm=True, **_PAPER),
    }

    def __init__(self, observation_space: spaces.Space, size: str = "small", **overrides: Any) -> None:
        config = resolve(self.presets, size, overrides)
        frames = Frames(observation_space, config.centre_pixels)
        warn_if_idle(config, overrides, frames.shape[0])
        # One group normalises each sample on its own, so that a batch's samples can't affect each other.
        norm = nn.BatchNorm2d if config.batch_norm else partial(nn.GroupNorm, 1)
        stem, shape = make_stem(frames.shape, config.stem, config.motion_gain, norm)
        super().__init__(observation_space, features_dim=[prod(shape), *config.dense][-1])

        self.size, self.config = size, config
        self.frames, self.stem = frames, stem
        accept_compiled_names(self)
        self.dropout = nn.Dropout(config.dropout)
        self.dense = make_dense(prod(shape), config.dense, config.layer_norm)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        cells = self.stem(self.frames(observations)).permute(0, 2, 3, 1)  # already this order in memory
        return self.dense(self.dropout(cells.flatten(1)))
