"""Finds which sprite the joystick moves or turns. It learns from observations alone, with no rewards or labels."""

from typing import Any

import torch as th
from torch import nn

from sb3_dtqn.nets.sprites import colour_vectors, scaling_of_columns
from sb3_dtqn.spaces import (
    AGE,
    AREA,
    CHANGE,
    COLOUR,
    DX,
    DY,
    HEIGHT,
    LEFT,
    N_COLOURS,
    N_PRESSED,
    N_SWITCHES,
    TOP,
    WIDTH,
)

_LOOKS = (LEFT, TOP, WIDTH, HEIGHT, AREA, AGE)  # no velocity, so that a player who stands still is found too
_HIDDEN = 32
_LESSON = 16  # the loss uses only this many observations of each batch, which is enough
# The weights of the last four actions, newest first, in the joystick push that a sprite's movement is compared with.
# The oldest is negative, since an agent that follows a ball would otherwise make the ball seem to follow the joystick.
_LAGS = (1.0, 0.5, 0.0, -0.5)
_TURNING = 2  # the weight of a sprite's turning, beside that of its movement


class PlayerFinder(nn.Module):
    """Predicts from a sprite's appearance how well it follows the joystick. The best-scoring sprite is the player."""

    scaling: th.Tensor
    lags: th.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.colours = nn.Embedding(N_COLOURS, _HIDDEN)
        self.embed, self.out = nn.Linear(len(_LOOKS), _HIDDEN, bias=False), nn.Linear(_HIDDEN, 1, bias=False)
        self.colours.weight.data *= 0.1
        self.out.weight.data *= 0.1
        self.register_buffer("scaling", scaling_of_columns()[:, list(_LOOKS), None, None], persistent=False)
        self.register_buffer("lags", th.tensor(_LAGS)[:, None], persistent=False)

    def forward(self, sprites: th.Tensor) -> th.Tensor:
        """(columns, batch, sprites) -> (batch, sprites)"""
        usual, spread, squash = self.scaling
        looks = (th.stack([sprites[column] for column in _LOOKS]) - usual) / spread
        looks = looks / (looks.abs() * squash + 1)
        hidden = self.embed(looks.flatten(1).T)
        hidden += colour_vectors(self.colours, sprites[COLOUR].flatten())
        return self.out(hidden.relu_()).view_as(sprites[0])

    def agreement(self, table: th.Tensor) -> th.Tensor:
        """How well each sprite's last movement or turn agrees with the joystick, (batch, sprites)."""
        pressed = table[:, -1, -N_PRESSED:].unflatten(1, (-1, N_SWITCHES))  # (batch, steps, switches)
        up, down, left, right, _ = (pressed * self.lags).sum(dim=1).T
        across = right - left
        # If down is never pressed, as in Pong, the joystick stands in for a paddle, and right may mean up.
        vertical = th.where(pressed[..., 1].any(), down - up, -across)
        pushes = th.stack([across, vertical], dim=1)
        # Centred, or scenery that always drifts one way would agree with an agent that mostly pushes that way.
        pushes = pushes - pushes.mean(dim=0)
        moving = (table[:, :-1, DX : DY + 1].sign() * pushes[:, None]).sum(dim=-1)
        # A ship that turns on the spot doesn't move, but its picture changes while left or right is held.
        sideways = pressed[:, 0, 2] + pressed[:, 0, 3]
        turning = table[:, :-1, CHANGE].sign() * (sideways - sideways.mean())[:, None]
        return moving + _TURNING * turning

    def loss(self, table: th.Tensor) -> th.Tensor:
        present = table[:_LESSON, :-1, WIDTH] > 0
        errors = self(table[:_LESSON, :-1].permute(2, 0, 1) * present) - self.agreement(table)[:_LESSON]
        return (errors * present).square().sum() / present.sum().clamp(min=1)

    def taught(self, features: th.Tensor, table: th.Tensor) -> th.Tensor:
        """Returns ``features`` with ``loss`` attached, so that any algorithm's backward pass also trains the finder."""
        return _AlsoDescend.apply(features, self.loss(table)) if th.is_grad_enabled() and self.training else features


class _AlsoDescend(th.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: th.Tensor, loss: th.Tensor) -> th.Tensor:
        return features.clone()

    @staticmethod
    def backward(ctx: Any, gradient: th.Tensor) -> Any:
        return gradient, gradient.new_ones(())
