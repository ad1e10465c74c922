"""The settings of each kind of network. Every field is an override that its extractor accepts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

from sb3_dtqn.checks import check_choice, check_count, check_fraction
from sb3_dtqn.nets.block import GATES
from sb3_dtqn.nets.readouts import READOUTS
from sb3_dtqn.nets.tokenizers import ConvSpec


@dataclass(frozen=True, kw_only=True)
class NetConfig:
    dense: Sequence[int] = (256,)
    layer_norm: bool = True
    dropout: float = 0.0

    def __post_init__(self) -> None:
        check_fraction("dropout", self.dropout)
        for field in fields(self):
            if field.type is bool and not isinstance(getattr(self, field.name), bool):
                raise ValueError(f"{field.name} must be True or False, not {getattr(self, field.name)!r}")
        if not isinstance(self.dense, Sequence):
            raise ValueError(f"dense must be a list of layer widths, such as [256], not {self.dense!r}")
        for width in self.dense:
            check_count("each width in dense", width)


@dataclass(frozen=True, kw_only=True)
class PixelConfig(NetConfig):
    centre_pixels: bool = False


@dataclass(frozen=True, kw_only=True)
class StemConfig(PixelConfig):
    stem: Sequence[ConvSpec] = ()
    motion_gain: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.motion_gain > 0:
            raise ValueError(f"motion_gain must be positive (1 turns it off), not {self.motion_gain!r}")
        for spec in self.stem if isinstance(self.stem, Sequence) else [self.stem]:
            if not isinstance(spec, Sequence) or len(spec) != 3 or not (spec[0] > 0 and spec[1] >= spec[2] > 0):
                raise ValueError(
                    f"each layer of stem must be (channels, kernel, stride) with stride <= kernel, not {spec!r}"
                )


@dataclass(frozen=True, kw_only=True)
class DCQNConfig(StemConfig):
    batch_norm: bool = False


@dataclass(frozen=True, kw_only=True)
class BlockConfig(NetConfig):
    width: int = 64
    depth: int = 1
    heads: int = 2
    ff_ratio: int = 2
    gate: str = "sigmoid"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("width", "depth", "heads", "ff_ratio"):
            check_count(name, getattr(self, name))
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        check_choice("gate", self.gate, GATES)


@dataclass(frozen=True, kw_only=True)
class TransformerConfig(BlockConfig, PixelConfig):
    readout: str = "flatten"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("readout", self.readout, READOUTS)


@dataclass(frozen=True, kw_only=True)
class PatchConfig(TransformerConfig, StemConfig):
    patch_size: int
    per_frame: bool = False
    pad: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("patch_size", self.patch_size)


Config = TypeVar("Config", bound=NetConfig)


def resolve(presets: Mapping[str, Config], size: str, overrides: Mapping[str, Any]) -> Config:
    """The preset of that size, with the user's overrides."""
    check_choice("size", size, presets)
    known = sorted(field.name for field in fields(presets[size]))
    if unknown := sorted(set(overrides) - set(known)):
        raise ValueError(f"This extractor has no setting {', '.join(unknown)}. It takes: size, {', '.join(known)}")
    return replace(presets[size], **overrides)
