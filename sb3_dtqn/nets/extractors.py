"""The paper's four networks, as SB3 feature extractors. Each takes ``(observation_space, size, **overrides)``."""

from functools import partial
from math import prod
from typing import Any, ClassVar

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_dtqn.nets.convolutions import make_stem
from sb3_dtqn.nets.frames import Frames
from sb3_dtqn.nets.pixels import PatchTokenizer, ProjectionTokenizer, StemOptions
from sb3_dtqn.nets.readouts import make_dense
from sb3_dtqn.nets.settings import Dense, resolve, warn_if_idle
from sb3_dtqn.nets.transformer import WHOLE, Transformer
from sb3_dtqn.sb3.torch import accept_compiled_names
from sb3_dtqn.typed import Flag

_PAPER = dict(layer_norm=False, centre_pixels=True)
_NATURE_STEM = ((32, 8, 4), (64, 4, 2), (64, 3, 1))


class _OnPatches(Transformer):
    tokenizer = PatchTokenizer

    def check(self, tokenizers: dict[str, Any], config: Any, overrides: dict[str, Any]) -> None:
        if tokenizers[WHOLE].frames.shape[0] == 1:
            warn_if_idle(overrides, "on a single frame", "motion_gain", "per_frame")
        elif tokenizers[WHOLE].options.per_frame:
            warn_if_idle(overrides, "with per_frame=True", "motion_gain")
        super().check(tokenizers, config, overrides)

    @property
    def takes_bytes(self) -> bool:
        """Whether the extractor accepts raw uint8 pixels, unscaled by SB3, under bfloat16 autocast on a CPU."""
        return type(self).forward is Transformer.forward and self.tokenizers[0].nested is not None


class DTQNExtractor(_OnPatches):
    """A vision transformer: each token is a linear map of one patch of pixels.

    :param observation_space: grey or colour images of any size, single or stacked
    :param size: ``"small"`` (trains on a laptop) or ``"paper"``
    :param overrides: ``width``, ``depth``, ``heads``, ``patch_size``, ``dropout``, ``gate``, ``readout``
        and the others in docs/reference.md
    """

    presets: ClassVar = {
        "small": dict(patch_size=14, motion_gain=8.0),
        "paper": dict(_PAPER, patch_size=16, per_frame=True, pad=False, width=512, depth=3, heads=16, ff_ratio=4)
        | dict(dense=(512, 128, 256), dropout=0.1),
    }


class ProjectionDTQNExtractor(Transformer):
    """The paper's "Efficient Attention" model: each token is a linear map of one whole frame.

    :param observation_space: grey or colour images of any size, single or stacked
    :param size: ``"small"`` (trains on a laptop) or ``"paper"``
    :param overrides: ``width``, ``depth``, ``heads``, ``dropout``, ``gate``, ``readout``
        and the others in docs/reference.md
    """

    tokenizer, takes_bytes = ProjectionTokenizer, False
    presets: ClassVar = {
        "small": dict(width=96, depth=2, heads=4, readout="attention"),
        "paper": dict(
            _PAPER, width=512, depth=8, heads=4, ff_ratio=4, readout="attention", dense=(1024, 512), dropout=0.1
        ),
    }


class ConvDTQNExtractor(_OnPatches):
    """A transformer behind a convolutional stem: each token is one cell of a feature map.

    :param observation_space: grey or colour images of any size, single or stacked
    :param size: ``"small"`` (trains on a laptop) or ``"paper"``
    :param overrides: as for :class:`DTQNExtractor`; ``patch_size`` counts cells of the stem's output
    """

    presets: ClassVar = {
        "small": dict(stem=((32, 6, 6),), patch_size=3, motion_gain=8.0),
        "paper": dict(_PAPER, stem=_NATURE_STEM, patch_size=1, width=1024, depth=3, heads=16, readout="attention")
        | dict(dense=(512,), dropout=0.1),
    }


class DCQNSettings(StemOptions, Dense):
    batch_norm: Flag = False
    """For DCQN: whether batch norm replaces a group norm of each sample."""


class DCQNExtractor(BaseFeaturesExtractor):
    """The paper's CNN: three normalised convolutions, then dense layers.

    :param observation_space: grey or colour images of any size, single or stacked
    :param size: ``"small"`` (trains on a laptop) or ``"paper"``
    :param overrides: ``stem``, ``dense``, ``features_dim``, ``dropout`` and the others in docs/reference.md
    """

    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "small": dict(stem=_NATURE_STEM, dense=(256, 256), motion_gain=8.0),
        "paper": dict(_PAPER, stem=((64, 8, 4), (128, 4, 2), (256, 2, 1)), dense=(2048, 1024), batch_norm=True),
    }

    def __init__(self, observation_space: spaces.Space, size: str = "small", **overrides: Any) -> None:
        (config,) = resolve(self.presets, size, overrides, DCQNSettings)
        frames = Frames(observation_space, config.centre_pixels)
        if not config.stem:
            warn_if_idle(overrides, "without a stem", "motion_gain", "batch_norm")
        elif frames.shape[0] == 1:
            warn_if_idle(overrides, "on a single frame", "motion_gain")
        if not config.dense:
            warn_if_idle(overrides, "without dense layers", "layer_norm")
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
