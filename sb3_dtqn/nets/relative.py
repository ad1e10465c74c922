"""Attention between tokens that have positions, which takes their relative positions into account."""

from typing import NamedTuple

import torch as th
from torch import nn

from sb3_dtqn.nets.readouts import hiding
from sb3_dtqn.sb3.torch import has_free_shapes, short_softmax

# The initial (x, y) window sizes, on a scale that suits pixels. The heads cycle through them, then learn their own.
_WINDOWS = ((8, 8), (8, 64), (32, 32), (200, 200))
_SCALES = (4, 16, 64)  # an offset is encoded at each of these scales
_WINDOW_PACE = 4  # the logarithm of a window's size learns this many times as fast as an ordinary weight
_KEY_SIZE = 16
_ITSELF = -1e4  # a token's logit for itself: it attends to itself only if it is alone, and never to padding


class Scene(NamedTuple):
    """The tokens' positions. The first ``attending`` tokens (all, if None) attend to every token that is present."""

    places: th.Tensor  # (batch, tokens, axes)
    present: th.Tensor  # (batch, tokens)
    attending: int | None = None


class RelativeAttention(nn.Module):
    """Each head looks through a Gaussian window around its token, and also returns the offset to where it looked.

    Each token has one vector that all heads use as both key and value, so a token that doesn't attend costs little.
    """

    def __init__(self, width: int, heads: int, axes: int = 2) -> None:
        super().__init__()
        self.heads, self.axes = heads, axes
        self.query, self.key = nn.Linear(width, heads * _KEY_SIZE), nn.Linear(width, _KEY_SIZE)
        self.out = nn.Linear(heads * (_KEY_SIZE + 2 * axes * len(_SCALES)), width)
        windows = th.tensor([_WINDOWS[-1 - head % len(_WINDOWS)] for head in range(heads)])
        self.log_windows = nn.Parameter(windows[:, th.arange(axes) % 2].log() / _WINDOW_PACE)  # (heads, axes)
        self.scales: th.Tensor  # (axes, axes * scales)
        self.register_buffer("scales", th.block_diag(*[1 / th.tensor(_SCALES)] * axes), persistent=False)

    def attend(self, x: th.Tensor, scene: Scene) -> tuple[th.Tensor, th.Tensor]:
        """The weights (batch, attending, heads, tokens), and the keys (batch, tokens, size) that they weigh.

        Up to a term that the softmax ignores, a window's ``-(p - q)² / 2s²`` is ``p · q / s² - p² / 2s²``.
        So the window is two more columns of the dot product for each axis, and no pairwise distances are computed.
        """
        places, present, n = scene
        queries = self.query(x[:, :n]).unflatten(-1, (self.heads, -1)) * _KEY_SIZE**-0.5
        sharpness = self._sharpness()
        pulls = places[:, :n, None] * sharpness
        queries = th.cat([queries, pulls, (-0.5 * sharpness).expand_as(pulls)], dim=-1)
        keys = th.cat([self.key(x), places, places * places], dim=-1)
        logits = queries.flatten(1, 2).bmm(keys.mT).unflatten(1, (-1, self.heads))
        order = th.arange(present.shape[1], device=present.device)
        bias = hiding(present, th.float32)[:, None, None] + _ITSELF * (order[:n, None, None] == order)
        return short_softmax(logits + bias), keys

    def mix(self, x: th.Tensor, scene: Scene) -> th.Tensor:
        """The values that each head has gathered, and its encoded offset to them: (batch, attending, heads * size)."""
        weights, keys = self.attend(x, scene)
        mixed = weights.flatten(1, 2).bmm(keys).unflatten(1, (-1, self.heads))
        values, looked_at, _ = mixed.split([_KEY_SIZE, self.axes, self.axes], dim=-1)
        offsets = (looked_at - scene.places[:, : scene.attending, None]) @ self.scales
        return th.cat([values, offsets.tanh(), (1 + offsets * offsets).reciprocal()], dim=-1).flatten(2)

    def mix_on_cpu(self, x: th.Tensor, scene: Scene) -> th.Tensor:
        """A faster ``mix`` for a CPU. Its results match for all the tokens that are present."""
        from sb3_dtqn.nets.relative_kernel import Mix  # numba takes a second to import

        queries, scales = self.query(x[:, : scene.attending].contiguous()), self.scales[0, : len(_SCALES)]
        return Mix.apply(queries, self.key(x), scene.places, scene.present, self._sharpness(), scales)

    def _sharpness(self) -> th.Tensor:
        """One over the square of each window's size, (heads, axes)."""
        return (-2 * _WINDOW_PACE * self.log_windows).exp()

    def forward(self, x: th.Tensor, scene: Scene) -> th.Tensor:
        """(batch, tokens, width) -> (batch, attending, width)"""
        fixed_places = not scene.places.requires_grad and scene.places.dtype == th.float32
        mix = self.mix_on_cpu if has_free_shapes(x) and fixed_places else self.mix
        with th.autocast(x.device.type, enabled=False):  # the window's large terms cancel, which needs float32
            mixed = mix(x.float(), scene)
        return self.out(mixed)
