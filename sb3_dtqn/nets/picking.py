"""Actions that pick a token, for updates that need head outputs for each action: stock DQN's and older agents'."""

from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn
from torch.nn import functional as F

from sb3_dtqn.actions import Choices
from sb3_dtqn.nets.discrete import from_zero
from sb3_dtqn.nets.picks import wire
from sb3_dtqn.nets.q_network import QHeadNetwork

_HIDDEN = 64
_LAST = 4  # this many actions are indexed from the end, so that a final "pass" keeps its weights as a list grows
_TOLD_APART = 256  # on a list, actions beyond this many share one row of ``own``


class PickingNetwork(QHeadNetwork):
    """One small network gives each action's outputs, from the read-out and the token that the action picks, if any.

    For a list, no weight's shape depends on the number of actions, so a trained network also takes longer lists.
    """

    own_rows: th.Tensor

    def __init__(self, *args: Any, picks: Any, dueling: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        extractor: Any = self.features_extractor
        space, n_outputs = self.action_space, self.head.n_outputs
        if not isinstance(space, spaces.Discrete) or self.action_parts is not None:
            raise ValueError(f"picks on {space} needs DTQN, with dueling=True and no action_parts: pass picks=False")
        self.given, self.dueling, wiring = picks, dueling, wire(picks, extractor, Choices(space))
        if wiring.acting or len(wiring.picked) != 1:
            raise ValueError(f"picks={picks!r} needs DTQN, with dueling=True: name one key to pick from")
        tokenizer, n = extractor.tokenizers[wiring.picked[0]], int(space.n)
        self.part, self.first, self.n_picks = wiring.picks[0][0]

        self.q_net[-1] = nn.Linear([self.features_dim, *self.net_arch][-1], _HIDDEN + dueling * n_outputs)
        self.from_token, self.out = nn.Linear(extractor.config.width, _HIDDEN), nn.Linear(_HIDDEN, n_outputs)
        for parameter in (*self.out.parameters(), *(each.data[_HIDDEN:] for each in self.q_net[-1].parameters())):
            parameter.data *= self.head.initial_scale
        # `own` has a learned vector for each action. If picks is sure, all the actions that pick a token share row 0.
        columns, size = th.arange(n), _TOLD_APART if tokenizer.varies else n
        rows = th.where(columns < n - _LAST, (columns + 1).clamp(max=size), size + n - columns)
        is_pick = (columns >= self.first) & (columns < self.first + self.n_picks)
        self.register_buffer("own_rows", rows * ~is_pick if wiring.sure[0] else rows, persistent=False)
        self.own = nn.Parameter(th.zeros(size + _LAST + 1, _HIDDEN))

    def outputs(self, obs: PyTorchObs) -> th.Tensor:
        extractor: Any = self.features_extractor
        obs = obs if self.starts is None else from_zero(obs, self.starts)
        parts = extractor.tokenize(preprocess_obs(obs, self.observation_space, self.normalize_images))
        tokens, present = extractor.encode(parts)
        features = extractor.read(parts, tokens, present)
        context = self.q_net(features)[:, None]  # (batch, 1, hidden + the value's outputs)

        lengths = [part.values.shape[1] for part in parts]
        present = th.ones_like(tokens[..., 0], dtype=th.bool) if present is None else present
        tokens, present = (each.split(lengths, dim=1)[self.part][:, : self.n_picks] for each in (tokens, present))
        own = self.own[self.own_rows]  # (actions, hidden)
        seen, hidden = (
            F.pad(each, (0, 0, self.first, len(own)))[:, : len(own)]
            for each in (present[..., None].to(tokens.dtype), self.from_token(tokens))
        )
        # Centre the own vectors over the tokens present, or actions that training never reached would stand out.
        common = seen.mT @ own / seen.sum(dim=1, keepdim=True).clamp(min=1)
        hidden = (hidden - common) * seen + own + context[..., :_HIDDEN]
        outputs = self.out(hidden.relu()).float()
        return outputs + context[..., _HIDDEN:] if self.dueling else outputs

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {**super()._get_constructor_parameters(), "picks": self.given}
