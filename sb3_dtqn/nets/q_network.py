"""The Q-network of our policies: SB3's, with optional dueling and histogram outputs."""

from typing import Any, cast

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn.policies import QNetwork
from torch import nn

from sb3_dtqn.actions import Choices
from sb3_dtqn.checks import check_count, check_flag, check_limit
from sb3_dtqn.nets.discrete import discrete_starts, from_zero
from sb3_dtqn.nets.heads import Head, Histogram
from sb3_dtqn.nets.limits import MAX_BINS, WEIGHT_BYTES, check_weights, dense_weights
from sb3_dtqn.sb3.torch import has_free_shapes
from sb3_dtqn.spaces import is_sb3_image

HEAD_ARGUMENTS = ("dueling", "head", "action_parts", "habit")  # the policy keywords that DTQN sets


def _mixing(action_parts: Any, n_actions: int, dueling: bool) -> th.Tensor:
    parts = np.array(action_parts, dtype=object)
    if parts.ndim != 2 or len(parts) != n_actions or not np.isin(parts, (0, 1)).all():
        raise ValueError(
            f"action_parts must have a row of 0 and 1 for each of the {n_actions} actions, not {action_parts}"
        )
    parts = parts.astype(np.float32)
    if len(np.unique(parts, axis=0)) < n_actions:
        raise ValueError("Two actions have the same row in action_parts, so their values would always be equal")
    if not dueling:
        raise ValueError("action_parts splits the advantages, so it needs dueling=True")
    return th.from_numpy(np.c_[np.ones(n_actions), parts - parts.mean(axis=0)]).float()


class QHeadNetwork(QNetwork):
    """With no option, this has the same parameters and outputs as SB3's ``QNetwork``.

    :param dueling: ``Q = V + A - mean(A)`` (Wang et al., arXiv 1511.06581)
    :param head: how a Q-value is read from an action's outputs, such as a histogram's mean
    :param action_parts: with ``dueling``, a row of 0 and 1 for each action that says which parts it has. An action's
        advantage is the sum of its parts' advantages.
    :param habit: add to each action's Q-value a bonus that ``DTQN`` sets, and that gets no gradient
    """

    options: th.Tensor  # as in ``Choices``
    starts_at: th.Tensor  # the number of each choice's first option
    habit: th.Tensor | None
    mixing: th.Tensor | None  # (actions, 1 + parts): from the value and the parts' advantages to the actions

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *args: Any,
        dueling: bool = False,
        head: Head | None = None,
        action_parts: Any = None,
        habit: bool = False,
        **kwargs: Any,
    ) -> None:
        check_flag("dueling", dueling)
        if head is not None and (not hasattr(head, "n_outputs") or isinstance(head, type)):
            raise ValueError(f"head must be an instance of Head, such as an Objective, not {head!r}")
        choices = Choices(action_space)
        super().__init__(observation_space, spaces.Discrete(n_actions := choices.n_columns), *args, **kwargs)
        self.action_space = cast(spaces.Discrete, action_space)
        self.register_buffer("options", th.from_numpy(choices.options), persistent=False)
        self.register_buffer("starts_at", th.from_numpy(choices.starts), persistent=False)
        self.dueling, self.head = bool(dueling), head or Head()
        check_count("the head's n_outputs", self.head.n_outputs)
        self.starts = discrete_starts(self.observation_space)
        self.scales_images = self.normalize_images and is_sb3_image(self.observation_space)
        self.action_parts = action_parts
        mixing = None if action_parts is None else _mixing(action_parts, n_actions, self.dueling)
        self.register_buffer("mixing", mixing, persistent=False)
        self.register_buffer("habit", th.zeros(n_actions) if habit else None)
        if dueling or self.head.n_outputs > 1:
            name, each = "n_bins" if isinstance(self.head, Histogram) else "n_outputs", int(self.head.n_outputs)
            rows = n_actions + self.dueling if mixing is None else mixing.shape[1]
            widths = [self.features_dim, *self.net_arch][-1], rows * each
            check_limit(name, each, MAX_BINS, WEIGHT_BYTES * dense_weights(widths))
            check_weights(f"{name}={each} with {n_actions} actions", dense_weights(widths))
            self.q_net[-1] = nn.Linear(*widths)
            for parameter in self.q_net[-1].parameters():
                parameter.data *= self.head.initial_scale

    def extract_features(self, obs: PyTorchObs, features_extractor: BaseFeaturesExtractor) -> th.Tensor:
        """Replaces SB3's method, whose check for images runs at every call and breaks up a compiled graph."""
        if self.starts is not None:
            obs = from_zero(obs, self.starts)
        if not (self.scales_images and isinstance(obs, th.Tensor)):
            return super().extract_features(obs, features_extractor)
        if obs.dtype == th.uint8 and has_free_shapes(obs):
            if th.is_autocast_enabled("cpu") and getattr(features_extractor, "takes_bytes", False):
                return features_extractor(obs)
            # Several times faster: NumPy's cast from uint8 is vectorised, and PyTorch's isn't.
            return features_extractor(th.from_numpy(obs.numpy().astype(np.float32)).div_(255))
        return features_extractor(obs.float() / 255)

    def outputs(self, obs: PyTorchObs) -> th.Tensor:
        """(batch, columns, the head's outputs), with a column for each option of each choice"""
        outputs = super().forward(obs).float().unflatten(-1, (-1, self.head.n_outputs))
        if self.mixing is not None:
            with th.autocast(outputs.device.type, enabled=False):  # bfloat16 would round small advantages away
                mixed = self.mixing @ outputs.transpose(0, -2).flatten(1)  # one product, not one for each sample
            return mixed.unflatten(1, outputs.transpose(0, -2).shape[1:]).transpose(0, -2)
        if not self.dueling:
            return outputs
        value, advantages = outputs.split([1, outputs.shape[-2] - 1], dim=-2)
        return advantages + (value - advantages.mean(dim=-2, keepdim=True))

    def values(self, outputs: th.Tensor) -> th.Tensor:
        """Turns ``outputs`` into Q-values, which removes the last axis."""
        return self.head.values(outputs)

    def forward(self, obs: PyTorchObs) -> th.Tensor:
        return self._with_habit(self.values(self.outputs(obs)))

    def _with_habit(self, values: th.Tensor) -> th.Tensor:
        return values if self.habit is None else values + self.habit

    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        if self.action_space.shape is None:
            raise ValueError(f"A tensor can't hold actions of {self.action_space}: call the model's own predict")
        rows = self(observation)[:, self.options].argmax(dim=-1) + self.starts_at
        return rows.reshape(-1, *self.action_space.shape)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = dict(dueling=self.dueling, head=self.head, action_parts=self.action_parts, habit=self.habit is not None)
        return {**super()._get_constructor_parameters(), **own}


class HistoryQNetwork(QHeadNetwork):
    """``outputs`` covers every step of the window, (batch, steps, actions, bins); Q-values are the newest step's."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Starting near zero keeps the noise of a fresh head from drowning small rewards.
        for parameter in self.q_net[-1].parameters():
            parameter.data *= min(0.01 / self.head.initial_scale, 1)

    def forward(self, obs: PyTorchObs) -> th.Tensor:
        return self._with_habit(self.values(self.outputs(obs)[:, -1]))
