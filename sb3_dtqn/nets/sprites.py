"""The transformer on ``AtariSprites``' lists."""

from typing import Any, ClassVar

import torch as th
from gymnasium import spaces
from torch import nn

from sb3_dtqn import spaces as columns
from sb3_dtqn.nets.configs import SpriteConfig, resolve
from sb3_dtqn.nets.readouts import SetPool
from sb3_dtqn.nets.relative import RelativeAttention
from sb3_dtqn.nets.transformer import Transformer
from sb3_dtqn.spaces import COLOUR, HEIGHT, LEFT, N_COLOURS, N_COLUMNS, N_PRESSED, RANK, TOP, WIDTH, is_sprites

_MIDDLE = 105.0  # of the screen, roughly. Places are counted from it, to keep their squares small.
# A column's usual value, its usual spread, and how hard it is squashed: z becomes z / (1 + squash * |z|).
_SCALING = {
    (columns.COLOUR, columns.RANK): (0, th.inf, 0),
    (columns.LEFT,): (76, 40, 0),
    (columns.TOP,): (100, 50, 0),
    (columns.WIDTH, columns.HEIGHT): (6, 3, 0.4),
    (columns.AREA,): (24, 12, 0.5),
    (columns.DX, columns.DY): (0, 1.25, 0.25),
    (columns.DRIFT_X, columns.DRIFT_Y): (0, 20, 0.4),
    (columns.CHANGE,): (0, 5, 0.6),
    (columns.STILL,): (2, 2, 0.8),
    (columns.AGE,): (2, 2, 1),
    tuple(range(columns.PICTURE, N_COLUMNS)): (50, 70, 0),
}


class SpriteTokenizer(nn.Module):
    """A token is a vector for its colour, plus a linear map of its other columns and of the last actions."""

    scaling: th.Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed, self.colours = nn.Linear(N_COLUMNS, width), nn.Embedding(N_COLOURS, width)
        self.actions = nn.Linear(N_PRESSED, width, bias=False)
        self.colours.weight.data *= 0.3
        by_column = {column: rule for group, rule in _SCALING.items() for column in group}
        scaling = th.tensor([by_column[column] for column in range(N_COLUMNS)]).T.contiguous()
        self.register_buffer("scaling", scaling, persistent=False)

    @staticmethod
    def ranked(table: th.Tensor) -> th.Tensor:
        """(batch, rows, columns) -> the sprites' rows by rank, and then padding."""
        present = table[:, :-1, WIDTH] > 0
        keys = (table[:, :-1, RANK] * 256 + table[:, :-1, TOP]) * 256 + table[:, :-1, LEFT]  # the place breaks ties
        order = th.where(present, keys, th.inf).argsort(dim=1)
        # A GPU would have to be waited for, and a compiled or exported graph has one size.
        if table.is_cpu and not (th.compiler.is_compiling() or th.jit.is_tracing()):
            order = order[:, : max(int(present.sum(dim=1).max()), 1)]
        return table[th.arange(table.shape[0], device=table.device)[:, None], order]

    def forward(self, sprites: th.Tensor, pressed: th.Tensor) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """Tokens (batch, sprites, width), which of them are present, and their centres (batch, sprites, 2)."""
        usual, spread, squash = self.scaling
        scaled = (sprites - usual) / spread
        tokens = self.embed(scaled / (scaled.abs() * squash + 1)) + self.colours(sprites[..., COLOUR].long())
        centres = sprites[..., LEFT : TOP + 1] + sprites[..., WIDTH : HEIGHT + 1] / 2 - _MIDDLE
        return tokens + self.actions(pressed)[:, None], sprites[..., WIDTH] > 0, centres


class SpriteDTQNExtractor(Transformer):
    """The gated transformer with a token for each sprite. The order of the sprites and the padding change nothing.

    :param observation_space: that of ``AtariSprites``
    :param size: ``"small"``
    :param overrides: ``attending``, how many of the liveliest sprites attend to all the others and are read out;
        ``attention=False``; ``width``, ``depth``, ``heads`` and the other fields of :class:`SpriteConfig`
    """

    presets: ClassVar = {"small": SpriteConfig()}

    def __init__(self, observation_space: spaces.Space, size: str = "small", **overrides: Any) -> None:
        config = resolve(self.presets, size, overrides)
        if not is_sprites(observation_space):
            raise ValueError(
                f"SpriteDTQNExtractor reads the lists of AtariSprites, not shape {observation_space.shape}: use "
                'make_atari(ID, observation="sprites"), or that wrapper with no frame stack and no normalisation'
            )
        tokenizer, readout = SpriteTokenizer(config.width), SetPool(config.width)
        pooled = readout.n_features + N_PRESSED
        super().__init__(observation_space, features_dim=[pooled, *config.dense][-1])
        self.size, self.config, self.tokenizer = size, config, tokenizer
        self._add_layers(config, 0, readout, pooled, RelativeAttention if config.attention else None)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        sprites, pressed = self.tokenizer.ranked(observations), observations[:, -1, -N_PRESSED:]
        if not (self.config.attention and self.blocks):  # so nothing looks at the others
            sprites = sprites[:, : self.config.attending]
        tokens, present, centres = self.tokenizer(sprites, pressed)
        pooled = self._relate(tokens, present, centres, self.config.attending)
        return self.dense(th.cat([pooled, pressed], dim=1))
