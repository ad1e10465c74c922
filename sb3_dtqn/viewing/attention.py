"""Where a transformer looks: laid over the game's screen, or drawn beside it for grids, tables and Dicts."""

from functools import partial
from typing import Any

import cv2
import numpy as np
import torch as th
from torch import nn

from sb3_dtqn.envs.atari import PAPER_HEIGHT, SIDE
from sb3_dtqn.nets.block import SelfAttention
from sb3_dtqn.nets.pairs import PairAttention
from sb3_dtqn.nets.pixels import PatchTokenizer, ProjectionTokenizer
from sb3_dtqn.nets.readouts import AttentionPool, ByPart, SetPool
from sb3_dtqn.nets.relative import RelativeAttention
from sb3_dtqn.nets.sprites import SpriteDTQNExtractor
from sb3_dtqn.nets.tokens import Tokens
from sb3_dtqn.viewing.panel import GLOW, draw_weights, side_by_side


class AttentionMap:
    """Records the attention of each forward pass, for the first observation of its batch.

    After a pass, ``by_key`` holds each token's weight: (rows, columns) for a grid or an image, and (rows,) for a table.
    An observation that isn't a Dict has the one key ``"observation"``. The weights add up to 1, and padding has none.
    """

    def __init__(self, extractor: Any) -> None:
        if isinstance(extractor, SpriteDTQNExtractor):
            raise ValueError("AttentionMap doesn't draw sprites: use sb3-dtqn enjoy --attention, or train dtqn/conv")
        tokenizers = list(getattr(extractor, "tokenizers", []))
        if not tokenizers or isinstance(tokenizers[0], ProjectionTokenizer) or not any(extractor.n_positions):
            raise ValueError(
                f"{type(extractor).__name__} has no attention over parts of the observation: --attention needs "
                "DTQNExtractor, ConvDTQNExtractor, or the extractor for sprites, grids, rows or Dicts"
            )
        if not extractor.attends:
            raise ValueError("This network has depth=0, so it has no attention to show: leave out --attention")
        self.tokenizer = tokenizers[0] if isinstance(tokenizers[0], PatchTokenizer) else None  # set for pixel input
        self.layouts: dict[str, tuple[int, ...]] = {}
        for key, each in zip(extractor.keys, tokenizers, strict=True):
            each.register_forward_hook(partial(self._start, key))
        for block in extractor.blocks:
            block.attention.register_forward_pre_hook(self._attend)
        extractor.readout.register_forward_pre_hook(self._read_out)

    def _start(self, key: str, tokenizer: Any, _: Any, tokens: Tokens) -> None:
        self.layouts[key] = tokenizer.layout if len(tokenizer.layout) > 1 else tokens.values.shape[1:2]
        self.flow: th.Tensor | None = None  # (token, source): how much of each source attention has brought to a token

    def _attend(self, attention: SelfAttention | RelativeAttention | PairAttention, inputs: tuple[Any, ...]) -> None:
        if isinstance(attention, RelativeAttention):
            weights = attention.attend(*inputs)[0][0].mean(dim=1)
        elif isinstance(attention, PairAttention):
            weights = attention.attend(*inputs)[0][0].unflatten(1, (-1, attention.heads)).mean(dim=2).T
        else:
            tokens, bias = inputs
            query, key, _ = attention.project(tokens[:1])
            logits = query @ key.mT / query.shape[-1] ** 0.5 + (0 if bias is None else bias[:1])
            weights = logits.float().softmax(dim=-1)[0].mean(dim=0)
        # Attention rollout (Abnar and Zuidema, arXiv 2005.00928): the identity stands for the residual connection.
        mixing = (weights + th.eye(len(weights), device=weights.device)) / 2
        self.flow = mixing if self.flow is None else mixing @ self.flow

    def _read_out(self, readout: nn.Module, inputs: tuple[Any, ...]) -> None:
        assert self.flow is not None
        shares = token_shares(readout, *inputs)
        weights = (shares / shares.sum().clamp(min=1) @ self.flow).float().numpy(force=True)  # (tokens,)
        if self.tokenizer is not None:
            self.weights = weights.reshape(-1, *self.tokenizer.layout[-2:]).sum(axis=0)  # (rows, columns), sum 1
            self.by_key = {"observation": self.weights}
            return
        runs = np.split(weights, np.cumsum([np.prod(layout) for layout in self.layouts.values()])[:-1])
        self.by_key = {key: run.reshape(layout) for (key, layout), run in zip(self.layouts.items(), runs, strict=True)}

    def picture(self) -> np.ndarray:
        """The last pass's weights, drawn without a screen: uint8 (height, width, 3)."""
        return draw_weights(self.by_key)

    def heat(self, height: int, width: int, centre_crop: bool = False) -> np.ndarray:
        """The last pass's weights on a screen of that size: 0 at the least attended patch, 1 at the most."""
        assert self.tokenizer is not None
        frame_size = self.tokenizer.frames.shape[1:]
        # Patch (i, j) is centred on pixel first + (i, j) * stride of the frame that the network sees.
        first, stride = np.zeros(2), np.ones(2)
        for conv in self.tokenizer.modules():
            if isinstance(conv, nn.Conv2d):
                first += stride * ((np.array(conv.kernel_size) - 1) / 2 - conv.padding)
                stride *= conv.stride
        whole = np.array([PAPER_HEIGHT, SIDE] if centre_crop else frame_size)
        first += (whole - frame_size) // 2
        zoom = np.array([height, width]) / whole
        (down, across), (top, left) = stride * zoom, (first + 0.5) * zoom - 0.5
        weights = (self.weights - self.weights.min()) / max(np.ptp(self.weights), 1e-12)
        placing = np.array([[across, 0, left], [0, down, top]])
        heat = cv2.warpAffine(weights, placing, (width, height), borderMode=cv2.BORDER_REPLICATE)
        unseen = round((whole[0] - frame_size[0]) / 2 * zoom[0])
        heat[:unseen], heat[height - unseen :] = 0, 0
        return heat

    def overlay(self, screen: np.ndarray, centre_crop: bool = False) -> np.ndarray:
        """Lays the weights over the screen, or draws them beside it if the network doesn't see that screen."""
        if self.tokenizer is None:
            return side_by_side(screen, self.picture())
        opacity = 0.55 * self.heat(screen.shape[0], screen.shape[1], centre_crop)[..., None] ** 2
        return ((1 - opacity) * screen + opacity * GLOW).astype(np.uint8)


def token_shares(readout: nn.Module, tokens: th.Tensor, valid: th.Tensor | None, *lengths: list[int]) -> th.Tensor:
    """Returns the read-out's weight on each token of the first observation, (tokens,). Unpadded tokens average 1."""
    if isinstance(readout, ByPart):
        return th.cat([token_shares(*part) for part in readout.split(tokens, valid, *lengths)])
    real = th.ones(tokens.shape[1], device=tokens.device) if valid is None else valid[0].float()
    if isinstance(readout, SetPool):
        return readout.weights(tokens[:1], real[None] > 0)[0].mean(dim=0) * real.sum()
    return readout.weights(tokens, valid)[0, :, 0] * real.sum() if isinstance(readout, AttentionPool) else real
