"""Which actions are legal, learned from the masks of training, for a ``predict`` that is given none."""

from typing import Any

import torch as th
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn
from torch.nn import functional as F

from sb3_dtqn.actions import Choices
from sb3_dtqn.learning.batch import Batch
from sb3_dtqn.nets.policies import QPolicy
from sb3_dtqn.sb3.torch import clipped_step

INTERVAL = 4  # it learns from one batch in so many
_LEARNING_RATE = 2e-3
_SURE = 2.0  # a logit; about nine chances in ten
_MISS_RATE = 0.05  # how quickly the share of misses forgets
_MOST_MISSES = 0.02


class Legality(nn.Module):
    """A second network, with a logit for each action. It is apart from the Q-values, so it can't bend them."""

    misses: th.Tensor  # how often its guess would lately have led to an illegal action
    options: th.Tensor  # as in ``Choices``
    owners: th.Tensor  # (columns,): the choice that each belongs to

    def __init__(self, policy: DQNPolicy) -> None:
        super().__init__()
        choices = Choices(policy.action_space)
        self.network = policy.make_q_net(plain=True) if isinstance(policy, QPolicy) else policy.make_q_net()
        # This brings along what the extractor knows of the observations' scale.
        self.network.features_extractor.load_state_dict(policy.q_net.features_extractor.state_dict())
        self.register_buffer("misses", th.ones(()))
        self.register_buffer("options", th.from_numpy(choices.options), persistent=False)
        self.register_buffer("owners", th.repeat_interleave(th.from_numpy(choices.sizes)), persistent=False)
        self.to(policy.device)
        self.optimizer = th.optim.Adam(self.network.parameters(), _LEARNING_RATE, fused=True)

    def update(self, batch: Batch, values: th.Tensor) -> None:
        """Is tested on the batch, and then learns from it. ``values`` are its Q-values (batch, steps, columns)."""
        assert batch.masks is not None
        self.train()
        logits, masks = self.network(batch.observations), batch.masks[:, -1]
        guessed = values[:, -1].masked_fill(~self._masks(logits.detach()), -th.inf)
        chosen = self.options[:, 0] + guessed[:, self.options].argmax(dim=-1)  # (batch, choices)
        self.misses.lerp_(1 - masks.gather(1, chosen).all(dim=1).float().mean(), _MISS_RATE)
        clipped_step(self.optimizer, F.binary_cross_entropy_with_logits(logits, masks.float()), max_grad_norm=None)

    @th.no_grad()
    def guess(self, observations: Any) -> th.Tensor:
        """The masks (batch, columns). It raises unless its guesses have proved right."""
        if (misses := self.misses.item()) > _MOST_MISSES:
            raise ValueError(
                "predict wasn't told which actions are legal, and this agent hasn't learned to tell that from its "
                f"observations: up to {misses:.0%} of its actions would be illegal. "
                "Pass action_masks=env.action_masks(), or info['action_mask']"
            )
        self.eval()
        return self._masks(self.network(observations))

    def _masks(self, logits: th.Tensor) -> th.Tensor:
        """The options that it is sure of. If a choice has none, its likeliest option stands in."""
        return logits >= logits[:, self.options].amax(dim=-1).clamp(max=_SURE)[:, self.owners]
