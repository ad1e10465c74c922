"""Draws attention in a separate panel, for tokens that have no place on the screen."""

from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw

GLOW = np.array([255, 60, 30], np.float32)
_WIDTH, _MARGIN, _LABEL, _ROW = 176, 8, 14, 16  # pixels
_UNLIT = np.array([48, 48, 48], np.float32)


def draw_weights(weights: Mapping[str, np.ndarray]) -> np.ndarray:
    """Draws each key's name and share of attention, above a square for each cell or a bar for each row.

    The more weight a token has, the brighter it is.

    :param weights: by key, (rows, columns) or (rows,)
    :return: uint8 (height, width, 3), whose size depends only on the shapes
    """
    inner = _WIDTH - 2 * _MARGIN
    heights = [min(_ROW * len(part), 2 * inner) if part.ndim == 1 else inner for part in weights.values()]
    panel = Image.new("RGB", (_WIDTH, _MARGIN + sum(_LABEL + height + _MARGIN for height in heights)))
    pen, top, most = ImageDraw.Draw(panel), _MARGIN, max(max(part.max() for part in weights.values()), 1e-12)
    for (key, part), height in zip(weights.items(), heights, strict=True):
        pen.text((_MARGIN, top), f"{part.sum():.0%} {' '.join(str(key).split())}", fill="white")
        side = inner / max(part.shape)
        down, across = (height / len(part), inner) if part.ndim == 1 else (side, side)
        for (row, column), weight in np.ndenumerate(part.reshape(len(part), -1)):
            x, y = _MARGIN + column * across, top + _LABEL + row * down
            colour = tuple(int(level) for level in _UNLIT + weight / most * (GLOW - _UNLIT))
            pen.rectangle((x, y, x + max(across - 2, 0), y + max(down - 2, 0)), fill=colour)
        top += _LABEL + height + _MARGIN
    return np.asarray(panel)


def side_by_side(*pictures: np.ndarray) -> np.ndarray:
    height = max(len(picture) for picture in pictures)
    return np.hstack([np.pad(picture, ((0, height - len(picture)), (0, 0), (0, 0))) for picture in pictures])
