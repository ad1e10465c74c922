"""Learns from training's masks which actions are legal, for calls of ``predict`` that are given no mask."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn
from torch.nn import functional as F

from sb3_dtqn.actions import Choices
from sb3_dtqn.learning.batch import Batch
from sb3_dtqn.nets.policies import QPolicy
from sb3_dtqn.sb3.torch import clear_gradients, clipped_step

_INTERVAL = 4  # it learns from one batch in this many, and is tested on one step in this many
_INTERVAL_ONCE_RIGHT = 32
_LEARNING_RATE = 2e-3
_SURE = 2.0  # the logit above which an action is taken to be legal; a probability of about 0.9
_REMEMBERED = 400  # the share of misses is averaged over about this many tests
_MOST_MISSES = 0.02


class Legality(nn.Module):
    """A second network, with a logit for each action. It shares no weights, so it can't distort the Q-values."""

    misses: th.Tensor  # the recent share of tests in which its masks would have led to an illegal action
    tests: th.Tensor
    options: th.Tensor  # as in ``Choices``
    owners: th.Tensor  # (columns,): the choice that each column belongs to

    def __init__(self, policy: DQNPolicy) -> None:
        super().__init__()
        self.choices = choices = Choices(policy.action_space)
        self.network = policy.make_q_net(plain=True) if isinstance(policy, QPolicy) else policy.make_q_net()
        # Copying the extractor also copies its running statistics of the observations.
        self.network.features_extractor.load_state_dict(policy.q_net.features_extractor.state_dict())
        self.register_buffer("misses", th.ones(()))
        self.register_buffer("tests", th.full((), 4.0))  # so that a few lucky guesses prove nothing
        self.register_buffer("options", th.from_numpy(choices.options), persistent=False)
        self.register_buffer("owners", th.repeat_interleave(th.from_numpy(choices.sizes)), persistent=False)
        self.to(policy.device)
        self.is_right = False  # whether it has lately made next to no mistakes
        self.optimizer = th.optim.Adam(self.network.parameters(), _LEARNING_RATE, fused=True)

    def is_due(self, count: int) -> bool:
        """:param count: the number of updates, or of steps, so far"""
        return count % (_INTERVAL_ONCE_RIGHT if self.is_right else _INTERVAL) == 1

    def update(self, batch: Batch) -> None:
        assert batch.masks is not None
        self.train()
        loss = F.binary_cross_entropy_with_logits(self.network(batch.observations), batch.masks[:, -1].float())
        clear_gradients(self.optimizer)
        loss.backward()
        clipped_step(self.optimizer, loss, max_grad_norm=None)

    @th.no_grad()
    def test(self, observations: Any, values: np.ndarray, masks: np.ndarray) -> None:
        """Updates ``misses`` from a step that it hasn't trained on. ``values`` and ``masks`` are (n_envs, columns)."""
        self.eval()
        guessed = self._masks(self.network(observations)).numpy(force=True)
        is_legal = self.choices.taken(masks, self.choices.best(values, guessed)).all(axis=1)
        self.tests += len(masks)
        self.misses.lerp_(th.full_like(self.misses, 1 - is_legal.mean()), len(masks) / self.tests)
        self.tests.clamp_(max=_REMEMBERED)
        self.is_right = self.misses.item() < _MOST_MISSES / 20

    @th.no_grad()
    def guess(self, observations: Any) -> th.Tensor:
        """Predicts the masks (batch, columns). It raises unless its recent predictions have proved reliable."""
        if (misses := self.misses.item()) > _MOST_MISSES:
            raise ValueError(
                "predict wasn't told which actions are legal, and this agent hasn't learned to tell that from its "
                f"observations: up to {misses:.0%} of its actions would be illegal. "
                "Pass action_masks=env.action_masks(), or info['action_mask']"
            )
        self.eval()
        return self._masks(self.network(observations))

    def _masks(self, logits: th.Tensor) -> th.Tensor:
        """Allows the options that are very likely legal. If a choice has none, its likeliest option is allowed."""
        return logits >= logits[:, self.options].amax(dim=-1).clamp(max=_SURE)[:, self.owners]
