"""The sprite network that first finds the player, and then describes the other sprites relative to the player."""

from math import tau
from typing import Any, ClassVar

import torch as th
from gymnasium import spaces
from torch import nn
from torch.nn import functional as F

from sb3_dtqn.nets.player_finder import PlayerFinder
from sb3_dtqn.nets.readouts import MaxAndMeanPool, SetPool
from sb3_dtqn.nets.settings import Layers
from sb3_dtqn.nets.sprites import MIDDLE, SpriteDTQNExtractor, SpriteReader, colour_vectors
from sb3_dtqn.nets.tokens import Tokenizer, Tokens
from sb3_dtqn.nets.transformer import Transformer
from sb3_dtqn.spaces import (
    COLOUR,
    DRIFT_X,
    DRIFT_Y,
    DX,
    DY,
    HEIGHT,
    LEFT,
    N_COLOURS,
    N_COLUMNS,
    N_PRESSED,
    N_SWITCHES,
    RANK,
    STILL,
    TOP,
    WIDTH,
)
from sb3_dtqn.typed import Count, Settings

# Each slice is a pair of columns: horizontal, then vertical.
_CORNER, _SIZE = slice(LEFT, TOP + 1), slice(WIDTH, HEIGHT + 1)
_SPEED, _DRIFT = slice(DX, DY + 1), slice(DRIFT_X, DRIFT_Y + 1)
# The (x, y) scales, in pixels, by which a sprite's offsets from the player are divided. The first three are for its
# centre, the fourth for its nearest edge, and the last for where it will be in _STEPS_AHEAD steps.
_SCALES = ((4, 4), (16, 16), (64, 64), (6, 10), (12, 12))
_STEPS_AHEAD = 4
_PERIODS = (16, 32, 64, 128)  # pixels; sinusoids of the player's position tell the corridors of a maze apart
_N_FEATURES = N_COLUMNS + 5 * len(_SCALES) + 2 + 1 + N_SWITCHES


class PlayerOptions(Settings):
    nearest: Count = 32
    """For `PlayerDTQNExtractor`: how many of the sprites nearest to the player become tokens. A sprite that stands
    still counts as further away."""


class PlayerTokenizer(SpriteReader):
    """Makes each token with a small MLP, from a sprite's columns and its offset from the player, who is token 0.

    Tensors have the columns as their first axis here, since a CPU is slow over a short last axis.
    """

    Options = PlayerOptions
    scales: th.Tensor
    frequencies: th.Tensor

    def __init__(self, space: spaces.Space, width: int, options: PlayerOptions) -> None:
        super().__init__(space)
        self.options, self.n_summary = options, width + 4 * len(_PERIODS) + N_PRESSED
        self.finder = PlayerFinder()
        self.embed, self.colours = nn.Linear(_N_FEATURES, width, bias=False), nn.Embedding(N_COLOURS, width)
        self.out = nn.Linear(width, width, bias=False)
        self.embed.weight.data *= 1.5
        self.colours.weight.data *= 0.3
        self.out.weight.data *= 2
        self.register_buffer("scales", th.tensor(_SCALES).float()[..., None, None], persistent=False)
        self.register_buffer("frequencies", tau / th.tensor(_PERIODS), persistent=False)

    def forward(self, table: th.Tensor) -> Tokens:
        sprites, pressed = self.chosen(table), table[:, -1, -N_PRESSED:]
        present = sprites[WIDTH] > 0
        centres = sprites[_CORNER] + sprites[_SIZE] / 2  # (2, batch, tokens)
        features = self._features(sprites, centres - centres[..., :1], pressed)
        hidden = self.embed(features.flatten(1).T)
        hidden += colour_vectors(self.colours, sprites[COLOUR].flatten())
        hidden = hidden.relu_()  # (batch * tokens, width)

        phases = (centres[..., 0].T[..., None] * self.frequencies).flatten(1)
        summary = th.cat([hidden[:: present.shape[1]], phases.sin(), phases.cos(), pressed], dim=1)
        tokens = self.out(hidden).unflatten(0, present.shape)
        return Tokens(tokens, present, centres.permute(1, 2, 0) - MIDDLE, self.finder.taught(summary, table))

    @th.no_grad()
    def chosen(self, table: th.Tensor) -> th.Tensor:
        """(batch, rows, columns) -> (columns, batch, tokens): the player, the sprites nearest to it, and padding."""
        sprites = table[:, :-1].permute(2, 0, 1).contiguous()
        present = sprites[WIDTH] > 0
        sprites = sprites * present
        player = self.finder(sprites).masked_fill(~present, -th.inf).argmax(dim=1, keepdim=True)  # (batch, 1)
        halves = sprites[_SIZE] / 2
        centres = sprites[_CORNER] + halves
        gaps = _gaps(centres - centres.gather(2, player.expand(2, -1, 1)), halves)
        # A sprite that stands still or has many look-alikes must be nearer to be chosen.
        remoteness = (16 + gaps[0] + 0.7 * gaps[1]) * (8 + sprites[RANK]) * (8 + sprites[STILL].clamp(max=16))
        remoteness = remoteness.masked_fill(~present, th.inf).scatter(1, player, -th.inf)
        order = remoteness.topk(min(self.options.nearest, present.shape[1]), dim=1, largest=False).indices
        return sprites.gather(2, order.expand(N_COLUMNS, -1, -1))

    def _features(self, sprites: th.Tensor, offsets: th.Tensor, pressed: th.Tensor) -> th.Tensor:
        """(features, batch, tokens), given each sprite's offset from the player (2, batch, tokens)."""
        usual, spread, squash = self.scaling[..., None, None]
        scaled = (sprites - usual) / spread
        scaled = scaled / (scaled.abs() * squash + 1)

        velocity = (sprites[_SPEED] + sprites[_DRIFT] / 16) / 2  # pixels a step
        gaps, soon = _gaps(offsets, sprites[_SIZE] / 2), offsets + _STEPS_AHEAD * velocity
        distances = th.stack([offsets, offsets, offsets, gaps, soon]) / self.scales  # (scales, 2, batch, tokens)
        nearness = 1 / (1 + distances * distances)
        sides = 1.5 * distances * nearness.sqrt()
        is_player = F.pad(th.full_like(offsets[:1, :, :1], 2), (0, offsets.shape[2] - 1))
        return th.cat(
            [
                scaled,
                sides.flatten(0, 1),
                (2 * nearness - 0.5).flatten(0, 1),  # in line with the player, along each axis
                3 * nearness[:, 0] * nearness[:, 1],  # and along both
                offsets.sign() * scaled[_SPEED],  # moving away
                is_player,
                pressed[:, :N_SWITCHES].T[..., None].expand(-1, -1, offsets.shape[2]),
            ]
        )


def _gaps(offsets: th.Tensor, halves: th.Tensor) -> th.Tensor:
    """The distances from the player's centre to the nearest edges of boxes with these offsets and half sizes."""
    return (offsets.abs() - halves).clamp(min=0)


class PlayerDTQNExtractor(SpriteDTQNExtractor):
    """Finds the player among the sprites, and attends over the sprites around it. The Atari recipe uses this.

    :param observation_space: that of ``AtariSprites``
    :param size: ``"small"``
    :param overrides: ``nearest``, how many sprites it looks at; ``attention=False``; ``depth=1``, for a gated block in
        which the sprites first attend to each other; ``width``, ``heads`` and the others in docs/reference.md
    """

    tokenizer = PlayerTokenizer
    layers = Layers  # no ``attending``, since ``nearest`` already limits the tokens
    presets: ClassVar = {"small": dict(heads=4, depth=0, readout="set")}

    @staticmethod
    def make_readout(tokenizers: list[Tokenizer], config: Any) -> tuple[nn.Module, int]:
        n_summary = tokenizers[0].n_summary
        if not config.attention and config.readout == "set":
            return MaxAndMeanPool(), 2 * config.width + n_summary
        if config.readout == "set":
            return SetPool(config.width, config.heads), (1 + config.heads) * config.width + n_summary
        return Transformer.make_readout(tokenizers, config)
