"""The transformer on ``AtariSprites``' lists."""

from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn
from torch.nn import functional as F

from sb3_dtqn import spaces as columns
from sb3_dtqn.nets.settings import Layers, warn_if_idle
from sb3_dtqn.nets.tokens import Tokenizer, Tokens, rows_in_use
from sb3_dtqn.nets.transformer import Transformer
from sb3_dtqn.sb3.torch import has_free_shapes
from sb3_dtqn.spaces import COLOUR, HEIGHT, LEFT, N_COLOURS, N_COLUMNS, N_PRESSED, RANK, TOP, WIDTH, as_box, is_sprites
from sb3_dtqn.typed import Count, Settings

MIDDLE = 105.0  # roughly the screen's centre. Places are measured from it, to keep their squares small.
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


def _sorting_keys(table: Any) -> Any:
    """Keys (batch, sprites) that sort an array or a tensor by rank, then by position, with padding last."""
    sprites = table[:, :-1]
    return (sprites[..., RANK] * 256 + sprites[..., TOP]) * 256 + sprites[..., LEFT] + (sprites[..., WIDTH] <= 0) * 1e9


def scaling_of_columns() -> th.Tensor:
    """``_SCALING`` as a tensor (3, columns): each column's usual value, spread and squash."""
    by_column = {column: rule for group, rule in _SCALING.items() for column in group}
    return th.tensor([by_column[column] for column in range(N_COLUMNS)]).T.contiguous()


def colour_vectors(vectors: nn.Embedding, colours: th.Tensor) -> th.Tensor:
    try:
        return vectors(colours.long())
    except IndexError as error:
        raise ValueError("These sprites have colours that don't exist: give VecNormalize norm_obs=False") from error


class SpriteReader(Tokenizer):
    """The base class of the sprite tokenizers."""

    cut, ordered, learns_positions, n_axes = "the sprites", False, False, 2
    scaling: th.Tensor

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        if not is_sprites(space):
            raise ValueError(
                f"This network reads the lists of AtariSprites, not shape {space.shape}: use the config "
                'dtqn/sprites, make_atari(ID, observation="sprites"), or that wrapper with no frame stack'
            )
        self.layout = as_box(space).shape[:1]
        self.register_buffer("scaling", scaling_of_columns(), persistent=False)

    def cut_padding(self, observations: np.ndarray, step: int) -> np.ndarray:
        rows = rows_in_use(observations[:, :-1, WIDTH] > 0, step)
        return np.concatenate([observations[:, :rows], observations[:, -1:]], axis=1)


class SpriteTokenizer(SpriteReader):
    """A token is the embedding of a sprite's colour, plus linear maps of its other columns and of the last actions."""

    Options, n_summary = Settings, N_PRESSED

    def __init__(self, space: spaces.Space, width: int, _: Any) -> None:
        super().__init__(space)
        self.embed, self.colours = nn.Linear(N_COLUMNS, width), nn.Embedding(N_COLOURS, width)
        self.actions = nn.Linear(N_PRESSED, width, bias=False)
        self.colours.weight.data *= 0.3

    @staticmethod
    def ranked(table: th.Tensor) -> th.Tensor:
        """Sorts the sprites of a table (batch, rows, columns) by rank, with padding last."""
        if has_free_shapes(table):  # NumPy sorts short rows several times as fast
            array = table.detach().numpy()
            keys = _sorting_keys(array)
            n_sprites = max(int((array[:, :-1, WIDTH] > 0).sum(axis=1).max()), 1)
            order = th.from_numpy(keys.argsort(axis=1)[:, :n_sprites])
        else:
            order = _sorting_keys(table).argsort(dim=1)
        rows = order + table.shape[1] * th.arange(table.shape[0], device=table.device)[:, None]
        return F.embedding(rows, table.flatten(0, 1))  # this copies whole rows, while indexing copies by element

    def forward(self, table: th.Tensor) -> Tokens:
        sprites, pressed = self.ranked(table), table[:, -1, -N_PRESSED:]
        usual, spread, squash = self.scaling
        scaled = (sprites - usual) / spread
        tokens = self.embed(scaled / (scaled.abs() * squash + 1)) + colour_vectors(self.colours, sprites[..., COLOUR])
        centres = sprites[..., LEFT : TOP + 1] + sprites[..., WIDTH : HEIGHT + 1] / 2 - MIDDLE
        return Tokens(tokens + self.actions(pressed)[:, None], sprites[..., WIDTH] > 0, centres, pressed)


class SpriteLayers(Layers):
    attending: Count = 12
    """For `SpriteDTQNExtractor`: how many of the best-ranked sprites attend to the others and reach the read-out.
    Without attention, every sprite reaches it."""


class SpriteDTQNExtractor(Transformer):
    """The gated transformer with a token for each sprite. The order of the sprites and the padding change nothing.

    :param observation_space: that of ``AtariSprites``
    :param size: ``"small"``
    :param overrides: ``attending``, how many sprites, by rank, attend to all the others and are read out;
        ``attention=False``; ``width``, ``depth``, ``heads`` and the others in docs/reference.md
    """

    tokenizer: type[Tokenizer] = SpriteTokenizer
    layers: ClassVar[type[Layers]] = SpriteLayers
    presets: ClassVar = {"small": dict(width=48, heads=4, readout="set")}

    def __init__(self, observation_space: spaces.Space, size: str = "small", **overrides: Any) -> None:
        if overrides.get("readout", "") is None:  # None asks for the preset's read-out
            del overrides["readout"]
        super().__init__(observation_space, size, **overrides)
        if not self.attends:  # without attention, a sprite has an effect only if it reaches the read-out
            warn_if_idle(overrides, "without attention", "attending")
            self.attending = None
