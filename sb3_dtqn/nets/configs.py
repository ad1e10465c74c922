"""The settings of each kind of network. Every field is an override that its extractor accepts."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from math import inf
from typing import Any, TypeVar

from sb3_dtqn.checks import check_choice, check_count, check_fraction, check_limit, check_number
from sb3_dtqn.nets.block import GATES
from sb3_dtqn.nets.limits import MAX_DEPTH, WEIGHT_BYTES, check_weights
from sb3_dtqn.nets.readings import GridReading, RowReading, VectorReading
from sb3_dtqn.nets.readouts import READOUTS
from sb3_dtqn.nets.tokenizers import ConvSpec


@dataclass(frozen=True, kw_only=True)
class NetConfig:
    dense: Sequence[int] = (256,)
    layer_norm: bool = True
    dropout: float = 0.0

    def __post_init__(self) -> None:
        check_fraction("dropout", self.dropout)
        for flag in fields(self):
            if flag.type is bool and not isinstance(getattr(self, flag.name), bool):
                raise ValueError(f"{flag.name} must be True or False, not {getattr(self, flag.name)!r}")
        if not isinstance(self.dense, Sequence):
            raise ValueError(f"dense must be a list of layer widths, such as [256], not {self.dense!r}")
        for width in self.dense:
            check_count("each width in dense", width)

    def idle(self, planes: int) -> dict[str, str]:
        """The settings that have nothing to act on, with the reason, for images of that many planes."""
        return {}


@dataclass(frozen=True, kw_only=True)
class PixelConfig(NetConfig):
    centre_pixels: bool = False


@dataclass(frozen=True, kw_only=True)
class StemConfig(PixelConfig):
    stem: Sequence[ConvSpec] = ()
    motion_gain: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("motion_gain", self.motion_gain)
        if not 0 < self.motion_gain < inf:
            raise ValueError(f"motion_gain must be positive and finite (1 turns it off), not {self.motion_gain!r}")
        wanted = "each layer of stem must be (channels, kernel, stride) with stride <= kernel"
        for spec in self.stem if isinstance(self.stem, Sequence) else [self.stem]:
            if not isinstance(spec, Sequence) or len(spec) != 3:
                raise ValueError(f"{wanted}, not {spec!r}")
            for number in spec:
                check_count("each number in stem", number)
            if spec[2] > spec[1]:
                raise ValueError(f"{wanted}, not {spec!r}")

    def idle(self, planes: int) -> dict[str, str]:
        return {"motion_gain": "on a single frame"} if planes == 1 else {}


@dataclass(frozen=True, kw_only=True)
class DCQNConfig(StemConfig):
    batch_norm: bool = False

    def idle(self, planes: int) -> dict[str, str]:
        no_stem = {} if self.stem else dict.fromkeys(["motion_gain", "batch_norm"], "without a stem")
        return super().idle(planes) | no_stem | ({} if self.dense else {"layer_norm": "without dense layers"})


@dataclass(frozen=True, kw_only=True)
class BlockConfig(NetConfig):
    width: int = 64
    depth: int = 1
    heads: int = 2
    ff_ratio: int = 2
    gate: str = "sigmoid"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("width", "heads", "ff_ratio"):
            check_count(name, getattr(self, name))
        check_count("depth", self.depth, minimum=0)  # 0 is the same network without attention
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        check_choice("gate", self.gate, GATES)
        squares = 4 + 2 * int(self.ff_ratio) + {"sigmoid": 4, "gru": 12}.get(self.gate, 0)
        weights = int(self.depth) * squares * int(self.width) ** 2
        check_limit("depth", self.depth, MAX_DEPTH, WEIGHT_BYTES * weights)
        check_weights(f"width={self.width}, depth={self.depth} and ff_ratio={self.ff_ratio}", weights)


@dataclass(frozen=True, kw_only=True)
class HistoryConfig(BlockConfig):
    def idle(self, planes: int) -> dict[str, str]:
        return {} if self.dense else {"layer_norm": "without dense layers"}


@dataclass(frozen=True, kw_only=True)
class TransformerConfig(BlockConfig, PixelConfig):
    readout: str = "flatten"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("readout", self.readout, READOUTS)


@dataclass(frozen=True, kw_only=True)
class ProjectionConfig(TransformerConfig):
    standardise: bool = False


@dataclass(frozen=True, kw_only=True)
class PatchConfig(TransformerConfig, StemConfig):
    patch_size: int
    per_frame: bool = False
    pad: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("patch_size", self.patch_size)

    def idle(self, planes: int) -> dict[str, str]:
        if planes == 1:
            return dict.fromkeys(["motion_gain", "per_frame"], "on a single frame")
        return {"motion_gain": "with per_frame=True"} if self.per_frame else {}


@dataclass(frozen=True, kw_only=True)
class PartsConfig(BlockConfig):
    """Narrow, as these tasks step quickly and an update's time decides how much is learned in a minute."""

    width: int = 32
    dense: Sequence[int] = (128,)
    readout: str | None = None  # flatten what has an order, and pool a set by attention
    normalize_images: bool = True  # the policy's own setting, which SB3 doesn't pass on

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.readout is not None:
            check_choice("readout", self.readout, READOUTS)


@dataclass(frozen=True, kw_only=True)
class TokenConfig(BlockConfig):
    width: int = 32
    dense: Sequence[int] = (128,)
    readout: str = "flatten"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("readout", self.readout, READOUTS)


@dataclass(frozen=True, kw_only=True)
class SpriteConfig(BlockConfig):
    width: int = 48
    heads: int = 4
    attending: int = 12
    attention: bool = True  # without it, a block keeps its feed-forward half

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("attending", self.attending)


@dataclass(frozen=True, kw_only=True)
class GridConfig(PartsConfig, GridReading):
    pass


@dataclass(frozen=True, kw_only=True)
class RowConfig(PartsConfig, RowReading):
    pass


@dataclass(frozen=True, kw_only=True)
class DictConfig(PartsConfig):
    keys: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class VectorConfig(NetConfig, VectorReading):
    dense: Sequence[int] = (128, 128)
    depth: int = 0  # so that depth=0 means "without attention" for every network that AutoPolicy may choose

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.depth != 0:
            raise ValueError(
                f"A vector's network has no attention, so depth can't be {self.depth!r}: set dense instead"
            )
        if not self.dense:
            raise ValueError("A vector's network is its dense layers: give dense at least one width")


Config = TypeVar("Config", bound=NetConfig)


def resolve(presets: Mapping[str, Config], size: str, overrides: Mapping[str, Any]) -> Config:
    """The preset of that size, with the user's overrides.

    ``features_dim``, as SB3's extractors take it, replaces the preset's last dense width, or follows the user's own.
    """
    check_choice("size", size, presets)
    known = sorted(["features_dim", *(setting.name for setting in fields(presets[size]))])
    if unknown := sorted(set(overrides) - set(known)):
        raise ValueError(f"This extractor has no setting {', '.join(unknown)}. It takes: size, {', '.join(known)}")
    config = replace(presets[size], **{name: value for name, value in overrides.items() if name != "features_dim"})
    if (features_dim := overrides.get("features_dim")) is None:
        return config
    check_count("features_dim", features_dim)
    replaces = "dense" not in overrides or features_dim in config.dense[-1:]
    return replace(config, dense=(*(config.dense[:-1] if replaces else config.dense), features_dim))


def warn_if_idle(config: NetConfig, overrides: Mapping[str, Any], planes: int = 0) -> None:
    """Only of what the user turned on: a preset serves every space."""
    for name, reason in config.idle(planes).items():
        if name in overrides and overrides[name] != (1 if name == "motion_gain" else False):
            warnings.warn(f"{name}={overrides[name]!r} has no effect {reason}", stacklevel=3)
