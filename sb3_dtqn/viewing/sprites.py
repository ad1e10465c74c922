"""Draws the sprites that an agent sees, and their attention to each other, on the enlarged screen."""

from typing import Any

import cv2
import numpy as np
import torch as th
from torch.nn import functional as F

from sb3_dtqn.nets.player import PlayerDTQNExtractor
from sb3_dtqn.nets.readouts import AttentionPool, SetPool
from sb3_dtqn.nets.sprites import SpriteDTQNExtractor
from sb3_dtqn.spaces import HEIGHT, LEFT, TOP, WIDTH
from sb3_dtqn.viewing.attention import token_shares
from sb3_dtqn.viewing.panel import GLOW

ZOOM = np.array([4, 3])  # across and down, since the console's pixels are wider than tall
_SEEN, _ATTENDING, _LINK = (110, 110, 110), (255, 255, 255), (80, 230, 255)
_NO_ATTENTION = "This network has no attention to show: leave out --attention"
# A sprite's attention is drawn if it has this share of the read-out, with a line to each sprite that gets this share of
# its attention.
_NOTABLE = 0.15


class SpriteAttention:
    """Records the attention of each forward pass, for the first observation of its batch. Sprites are in rank order.

    After a pass, ``boxes`` (sprites, 4) holds their left, top, width and height. ``gazes`` (attending, heads, sprites)
    holds the first block's attention, and ``shares`` (attending,) how much the read-out takes of each.
    """

    def __init__(self, extractor: SpriteDTQNExtractor) -> None:
        if not extractor.attends:
            raise ValueError(_NO_ATTENTION)
        extractor.tokenizers[0].register_forward_pre_hook(self._note_boxes)
        extractor.blocks[0].get_submodule("attention").register_forward_pre_hook(self._note_gazes)
        extractor.readout.register_forward_pre_hook(self._note_shares)

    def _note_boxes(self, tokenizer: Any, inputs: tuple[th.Tensor, ...]) -> None:
        rows = tokenizer.ranked(inputs[0])[0].numpy(force=True).astype(int)
        self.boxes = rows[rows[:, WIDTH] > 0][:, [LEFT, TOP, WIDTH, HEIGHT]]

    def _note_gazes(self, attention: Any, inputs: tuple[th.Tensor, ...]) -> None:
        n = len(self.boxes)
        self.gazes = attention.attend(*inputs)[0][0, :n, :, :n].numpy(force=True)

    def _note_shares(self, readout: Any, inputs: tuple[Any, ...]) -> None:
        shares = token_shares(readout, *inputs)[: len(self.boxes)]
        self.shares = (shares / shares.sum()).numpy(force=True)

    def overlay(self, screen: np.ndarray) -> np.ndarray:
        """Draws a box around each sprite: grey if it is only seen, and white if it also attends to others.

        A red box has a large share of the read-out, and lines lead from it to the sprites that it attends to most.
        """
        picture = screen.repeat(ZOOM[1], axis=0).repeat(ZOOM[0], axis=1)
        corners, sizes = self.boxes[:, :2] * ZOOM, self.boxes[:, 2:] * ZOOM
        centres = (corners + sizes // 2).tolist()
        for i in reversed(range(len(corners))):
            share = self.shares[i] if i < len(self.shares) else None
            colour = _SEEN if share is None else GLOW.tolist() if share >= _NOTABLE else _ATTENDING
            thickness = 1 + round(4 * (share or 0))
            cv2.rectangle(picture, (corners[i] - 2).tolist(), (corners[i] + sizes[i] + 1).tolist(), colour, thickness)
        for i in np.flatnonzero(self.shares >= _NOTABLE).tolist():
            for j in np.flatnonzero((gaze := self.gazes[i].mean(axis=0)) >= _NOTABLE):
                cv2.line(picture, centres[i], centres[j], _LINK, 1 + round(3 * gaze[j]))
        return picture


class PlayerAttention(SpriteAttention):
    """For a network in which only the player, the first sprite, attends. ``gazes`` covers the other sprites."""

    def __init__(self, extractor: PlayerDTQNExtractor) -> None:
        if not isinstance(extractor.readout, SetPool | AttentionPool):
            raise ValueError(_NO_ATTENTION)
        extractor.tokenizers[0].register_forward_pre_hook(self._note_boxes)
        extractor.readout.register_forward_pre_hook(self._note_gazes)

    def _note_boxes(self, tokenizer: Any, inputs: tuple[th.Tensor, ...]) -> None:
        rows = tokenizer.chosen(inputs[0][:1])[:, 0].T.numpy(force=True).astype(int)
        self.boxes = rows[rows[:, WIDTH] > 0][:, [LEFT, TOP, WIDTH, HEIGHT]]
        self.shares = np.ones(min(len(self.boxes), 1))

    def _note_gazes(self, attention: Any, inputs: tuple[Any, ...]) -> None:
        shares = token_shares(attention, *inputs)[: len(self.boxes)]
        shares[:1] = 0  # the player often takes most of its own attention, which would hide the rest
        self.gazes = F.normalize(shares, p=1, dim=0)[None, None].numpy(force=True)
