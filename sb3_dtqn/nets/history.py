"""Causal attention over a window of past steps, laid out as ``HistoryWrapper`` gives it."""

from math import prod
from typing import Any, ClassVar

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.type_aliases import TensorDict
from torch import nn
from torch.nn import functional as F

from sb3_dtqn.nets.convolutions import make_stem
from sb3_dtqn.nets.frames import Frames
from sb3_dtqn.nets.limits import check_weights, dense_weights
from sb3_dtqn.nets.settings import Blocks, warn_if_idle
from sb3_dtqn.nets.tokens import Tokenizer, Tokens
from sb3_dtqn.nets.transformer import WHOLE, Transformer
from sb3_dtqn.spaces import ACTION, IMAGE, MASK, REWARD, VECTOR, check_tokens, one_step, window_length
from sb3_dtqn.typed import Settings

# Scales up the distance bias: Adam moves a weight by only about the learning rate at each step, and sharp attention
# needs logits of several units.
_DISTANCE_GAIN = 10


def check_window(space: spaces.Space) -> None:
    if not window_length(space):
        raise ValueError(
            f"HistoryPolicy needs a window of past steps, not {space}. Wrap the environment first:\n"
            "    env = sb3_dtqn.HistoryWrapper(env, context_length=16)\n"
            "or, in a YAML file:\n"
            "    env_wrapper: [{sb3_dtqn.HistoryWrapper: {context_length: 16}}]"
        )


class ImageEmbedding(nn.Module):
    """A small CNN, applied to each step: (batch, steps, ...) -> (batch, steps, width)."""

    def __init__(self, space: spaces.Box, width: int) -> None:
        super().__init__()
        self.space, self.frames = space, Frames(space)
        first = (16, 8, 4) if min(self.frames.shape[1:]) >= 64 else (16, 4, 2)
        self.stem, shape = make_stem(self.frames.shape, [first, (32, 4, 2)], motion_gain=1.0)
        check_weights(f"width={width} on images of shape {space.shape}", dense_weights([prod(shape), width]))
        self.linear = nn.Linear(prod(shape), width)

    def forward(self, images: th.Tensor) -> th.Tensor:
        cells = self.stem(self.frames(preprocess_obs(images.flatten(0, 1), self.space)))
        return self.linear(cells.flatten(1)).unflatten(0, images.shape[:2])


class StepTokenizer(Tokenizer):
    """A token for each step of the window."""

    Options, learns_positions = Settings, False
    running_mean: th.Tensor  # named as PyTorch and SB3 name running statistics
    running_var: th.Tensor
    calibrated: th.Tensor

    def __init__(self, space: spaces.Dict, width: int, _: Any) -> None:
        super().__init__()
        check_window(space)
        steps, self.layout = {key: one_step(part) for key, part in space.items()}, (window_length(space),)
        n_numbers = 1 + (2 * steps[VECTOR].shape[0] if VECTOR in steps else 0)
        self.register_buffer("running_mean", th.zeros(n_numbers))
        self.register_buffer("running_var", th.ones(n_numbers))
        self.register_buffer("calibrated", th.tensor(False))
        self.embed = nn.Linear(n_numbers + steps[ACTION].shape[0] + 1, width)
        self.images = nn.ModuleDict(
            {key: ImageEmbedding(part, width) for key, part in steps.items() if key.startswith(IMAGE)}
        )

    def calibrate(self, windows: TensorDict, final: bool) -> None:
        """Sets the mean and scale of each input number, so that observations of any units train alike."""
        numbers = _numbers(windows)[windows[MASK] > 0]
        variance, mean = th.var_mean(numbers, dim=0, correction=0)
        self.running_mean.copy_(mean)
        self.running_var.copy_(th.where(variance > 1e-12, variance, 1.0))
        self.calibrated.fill_(final)

    def forward(self, windows: TensorDict) -> Tokens:
        present = windows[MASK] > 0  # (batch, steps)
        if present.shape[1:] != self.layout:
            raise ValueError(
                f"This extractor was built for a {MASK} of shape (batch, {self.n_tokens}), but got "
                f"{tuple(present.shape)}: use the context_length that it was trained with"
            )
        # asinh tames values far beyond those seen when calibrating.
        numbers = ((_numbers(windows) - self.running_mean) * self.running_var.rsqrt()).asinh()
        tokens = self.embed(th.cat([numbers, windows[ACTION], _earlier(windows[MASK][..., None])], dim=-1))
        for key, embed in self.images.items():
            tokens = tokens + embed(windows[key])
        return Tokens(th.where(present[..., None], tokens, 0), present)


class HistoryExtractor(Transformer):
    """Gives features for every step of the window, (batch, steps, features), each from that step and earlier ones.

    :param observation_space: that of a ``HistoryWrapper``
    :param overrides: ``width``, ``depth``, ``heads``, ``gate`` and the others in docs/reference.md
    """

    tokenizer, layers = StepTokenizer, Blocks
    presets: ClassVar = {"small": dict(width=48, depth=2, heads=4, dense=(128,))}
    distances: th.Tensor

    def __init__(self, observation_space: spaces.Dict, size: str = "small", **overrides: Any) -> None:
        super().__init__(observation_space, size, **overrides)
        # Attention sees only how far back a step is, so what is learned at one position applies to all of them.
        positions = th.arange(window_length(observation_space))
        self.register_buffer("distances", positions[:, None] - positions, persistent=False)  # (query, key)
        self.distance_bias = nn.Parameter(th.zeros(self.config.heads, len(positions)))

    def check(self, tokenizers: dict[str, Tokenizer], config: Any, overrides: dict[str, Any]) -> None:
        check_tokens("context_length", tokenizers[WHOLE].n_tokens, config.heads)
        if not config.dense:
            warn_if_idle(overrides, "without dense layers", "layer_norm")

    @staticmethod
    def make_readout(tokenizers: list[Tokenizer], config: Any) -> tuple[nn.Module, int]:
        return nn.Identity(), config.width

    def attention_bias(self, present: Any, dtype: th.dtype) -> th.Tensor:
        # Padding attends to itself, as a softmax over nothing is NaN.
        visible = (present[:, None, None] & (self.distances > 0)) | (self.distances == 0)
        bias = _DISTANCE_GAIN * self.distance_bias[:, self.distances.clamp(min=0)]  # (heads, query, key)
        return th.where(visible, bias, -th.inf)

    def read(self, parts: list[Tokens], tokens: th.Tensor, present: th.Tensor | None) -> th.Tensor:
        return self.dense(tokens)


def _earlier(values: th.Tensor) -> th.Tensor:
    """Each step's predecessor in (batch, steps, features), and zeros for the first."""
    return F.pad(values, (0, 0, 1, -1))


def _numbers(windows: TensorDict) -> th.Tensor:
    """Each step's reward, its vector, and the vector's change. Attention alone is slow to detect a small change."""
    parts = [windows[REWARD][..., None]]
    if VECTOR in windows:
        vectors = windows[VECTOR]
        parts += [vectors, th.where(_earlier(windows[MASK][..., None]) > 0, vectors - _earlier(vectors), 0)]
    return th.cat(parts, dim=-1)
