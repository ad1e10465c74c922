"""Where a transformer looks, laid over the game's screen."""

from typing import Any

import cv2
import numpy as np
import torch as th
from torch import nn

from sb3_dtqn.envs.atari import PAPER_HEIGHT, SIDE
from sb3_dtqn.nets.block import SelfAttention
from sb3_dtqn.nets.readouts import AttentionPool
from sb3_dtqn.nets.tokenizers import PatchTokenizer

_GLOW = np.array([255, 60, 30], np.float32)


class AttentionMap:
    """Records the attention of each forward pass of an extractor whose tokens are patches."""

    def __init__(self, extractor: Any) -> None:
        self.tokenizer = getattr(extractor, "tokenizer", None)
        if not isinstance(self.tokenizer, PatchTokenizer):
            raise ValueError(
                f"{type(extractor).__name__} has no attention over parts of the screen: "
                "--attention needs DTQNExtractor or ConvDTQNExtractor"
            )
        if not extractor.blocks:
            raise ValueError("This network has depth=0, so it has no attention to show: leave out --attention")
        self.frame_size = extractor.frames.shape[1:]
        self.tokenizer.embed.register_forward_hook(self._start)
        for block in extractor.blocks:
            block.attention.register_forward_pre_hook(self._attend)
        extractor.readout.register_forward_pre_hook(self._read_out)

    def _start(self, _: nn.Module, inputs: Any, cells: th.Tensor) -> None:
        self.grid = tuple(cells.shape[2:])
        self.flow: th.Tensor | None = None  # (token, patch): how much of each patch attention has brought to a token

    def _attend(self, attention: SelfAttention, inputs: tuple[th.Tensor, ...]) -> None:
        query, key, _ = attention.project(inputs[0][:1])
        weights = (query @ key.mT / query.shape[-1] ** 0.5).softmax(dim=-1)[0].mean(dim=0)
        # Attention rollout (Abnar and Zuidema, arXiv 2005.00928): half of a token passes each block unmixed.
        mixing = (weights + th.eye(len(weights), device=weights.device)) / 2
        self.flow = mixing if self.flow is None else mixing @ self.flow

    def _read_out(self, readout: nn.Module, inputs: tuple[th.Tensor, ...]) -> None:
        assert self.flow is not None
        pooled = readout.weights(inputs[0])[0].T @ self.flow if isinstance(readout, AttentionPool) else self.flow
        self.weights = pooled.mean(dim=0).reshape(-1, *self.grid).sum(dim=0).numpy(force=True)  # (rows, columns), sum 1

    def heat(self, height: int, width: int, centre_crop: bool = False) -> np.ndarray:
        """The last pass's weights on a screen of that size: 0 at the least attended patch, 1 at the most."""
        assert self.tokenizer is not None
        # Patch (i, j) is centred on pixel first + (i, j) * stride of the frame that the network sees.
        first, stride = np.zeros(2), np.ones(2)
        for conv in self.tokenizer.modules():
            if isinstance(conv, nn.Conv2d):
                first += stride * ((np.array(conv.kernel_size) - 1) / 2 - conv.padding)
                stride *= conv.stride
        whole = np.array([PAPER_HEIGHT, SIDE] if centre_crop else self.frame_size)
        first += (whole - self.frame_size) // 2
        zoom = np.array([height, width]) / whole
        (down, across), (top, left) = stride * zoom, (first + 0.5) * zoom - 0.5
        weights = (self.weights - self.weights.min()) / max(np.ptp(self.weights), 1e-12)
        placing = np.array([[across, 0, left], [0, down, top]])
        heat = cv2.warpAffine(weights, placing, (width, height), borderMode=cv2.BORDER_REPLICATE)
        unseen = round((whole[0] - self.frame_size[0]) / 2 * zoom[0])
        heat[:unseen], heat[height - unseen :] = 0, 0
        return heat

    def overlay(self, screen: np.ndarray, centre_crop: bool = False) -> np.ndarray:
        opacity = 0.55 * self.heat(screen.shape[0], screen.shape[1], centre_crop)[..., None] ** 2
        return ((1 - opacity) * screen + opacity * _GLOW).astype(np.uint8)
