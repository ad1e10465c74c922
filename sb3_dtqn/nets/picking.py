"""Actions that pick a row of a table, an item of a list or a cell of a board, and take their value from its token."""

from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn
from torch.nn import functional as F

from sb3_dtqn.checks import check_choice
from sb3_dtqn.nets.discrete import from_zero
from sb3_dtqn.nets.grids import GridTokenizer
from sb3_dtqn.nets.history import HistoryExtractor
from sb3_dtqn.nets.q_network import QHeadNetwork
from sb3_dtqn.nets.transformer import Transformer
from sb3_dtqn.typed import Flag, Natural, Settings

_HIDDEN = 64
_LAST = 4  # so many actions are counted from the end, where "pass" stays however long the lists get
_TOLD_APART = 256  # the later actions on a list share what is particular to them


class Picks(Settings, title="picks"):
    key: str | None = None
    """The key of a Dict whose tokens are picked."""
    first: Natural | None = None
    """How many other actions come before the one that picks token 0. By default, those with a number below 0."""
    extra: Natural | None = None
    """How many other actions come last. For a table or a board, the sizes tell."""
    sure: Flag = True
    """With False, each action also learns what is particular to it, in case it picks nothing after all."""

    @staticmethod
    def read(given: Any) -> "Picks":
        if not isinstance(given, str | dict) and given is not True:
            raise ValueError(f"picks must be True, False, a key of the observation, or a dict, not {given!r}")
        return Picks(**(given if isinstance(given, dict) else {} if given is True else {"key": given}))


class PickingNetwork(QHeadNetwork):
    """One small network gives each action's outputs, from its token and the read-out. Other actions have no token.

    No weight's shape depends on the number of actions of a list, so it can go on to longer ones.
    """

    own_rows: th.Tensor

    def __init__(self, *args: Any, picks: Any, dueling: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        extractor, space, n_outputs = self.features_extractor, self.action_space, self.head.n_outputs
        if not isinstance(space, spaces.Discrete) or self.action_parts is not None:
            raise ValueError(
                f"picks needs Discrete actions and no action_parts, and these are {space}: pass picks=False"
            )
        if not isinstance(extractor, Transformer) or extractor.attending or isinstance(extractor, HistoryExtractor):
            raise ValueError(f"picks needs the extractor for rows, grids or Dicts, not {type(extractor).__name__}")
        self.given, self.dueling, picks = picks, dueling, Picks.read(picks)
        if picks.key is None and len(extractor.keys) > 1:
            raise ValueError(f"picks must name the key whose tokens are picked, one of {extractor.keys}")
        check_choice("picks", picks.key or extractor.keys[0], extractor.keys)
        self.part = extractor.keys.index(picks.key) if picks.key else 0
        tokenizer, n = extractor.tokenizers[self.part], int(space.n)
        below_zero = min(-int(space.start), n - (1 if getattr(tokenizer, "flagged", False) else tokenizer.n_tokens))
        self.first = max(below_zero, 0) if picks.first is None else picks.first
        self.n_picks = min(n - self.first - (picks.extra or 0), tokenizer.n_tokens)
        if self.n_picks < (1 if getattr(tokenizer, "flagged", False) else tokenizer.n_tokens):
            raise ValueError(f"picks needs an action for each token of {tokenizer.cut}, and {space} has too few")
        if isinstance(tokenizer, GridTokenizer) and tokenizer.layout != tokenizer.board[:2]:
            raise ValueError("picks needs a token for each cell: give the extractor neighbours=True or patch_size=1")

        self.q_net[-1] = nn.Linear([self.features_dim, *self.net_arch][-1], _HIDDEN + dueling * n_outputs)
        self.from_token, self.out = nn.Linear(extractor.config.width, _HIDDEN), nn.Linear(_HIDDEN, n_outputs)
        for parameter in (*self.out.parameters(), *(each.data[_HIDDEN:] for each in self.q_net[-1].parameters())):
            parameter.data *= self.head.initial_scale
        # What is particular to each action. If they surely pick, those that do share row 0.
        columns, size = th.arange(n), _TOLD_APART if getattr(tokenizer, "flagged", False) else n
        rows = th.where(columns < n - _LAST, (columns + 1).clamp(max=size), size + n - columns)
        is_pick = (columns >= self.first) & (columns < self.first + self.n_picks)
        self.register_buffer("own_rows", rows * ~is_pick if picks.sure else rows, persistent=False)
        self.own = nn.Parameter(th.zeros(size + _LAST + 1, _HIDDEN))

    def outputs(self, obs: PyTorchObs) -> th.Tensor:
        extractor: Any = self.features_extractor
        obs = obs if self.starts is None else from_zero(obs, self.starts)
        parts = extractor.tokenize(preprocess_obs(obs, self.observation_space, self.normalize_images))
        tokens, present = extractor.encode(parts)
        context = self.q_net(extractor.read(parts, tokens, present))[
            :, None
        ]  # (batch, 1, hidden + the value's outputs)

        start = sum(part.values.shape[1] for part in parts[: self.part])
        picked = slice(start, start + min(parts[self.part].values.shape[1], self.n_picks))
        seen = th.ones_like(tokens[:, picked, :1]) if present is None else present[:, picked, None].to(tokens.dtype)
        own = self.own[self.own_rows]  # (actions, hidden)
        # Only differences among the tokens present count, or actions that training never reached would stand apart.
        common = seen.mT @ own[self.first :][: seen.shape[1]] / seen.sum(dim=1, keepdim=True).clamp(min=1)
        hidden = (self.from_token(tokens[:, picked]) - common) * seen
        hidden = F.pad(hidden, (0, 0, self.first, len(own) - self.first - seen.shape[1])) + own + context[..., :_HIDDEN]
        outputs = self.out(hidden.relu()).float()
        return outputs + context[..., _HIDDEN:] if self.dueling else outputs

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {**super()._get_constructor_parameters(), "picks": self.given}
