"""The Q-network for actions that pick a token, belong to a token, or are made of several choices.

    Q(s, a) = V(s) - the sum over choices k of gap_k(s, a_k | a_1 .. a_k-1)

A gap is how far an option trails the best legal one, given the earlier choices. This form can represent any joint
Q-values. Taking the best option of each choice in turn gives the best action, and that action's value is V, so no
search is needed. With a single choice V is defined differently, as ``ChoiceNetwork.lead`` explains.
"""

from itertools import groupby
from typing import Any, NamedTuple

import torch as th
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn
from torch.nn import functional as F

from sb3_dtqn.actions import Choices
from sb3_dtqn.nets.discrete import from_zero
from sb3_dtqn.nets.graphs import GraphTokenizer
from sb3_dtqn.nets.picks import Pick, wire
from sb3_dtqn.nets.q_network import QHeadNetwork

_HIDDEN = 64
# At least this many options are indexed from the end, so that a final "pass" keeps its weights as a list grows.
_LAST = 4
# Own terms come into use when their gain exceeds _PROOF standard errors, and go out of use below _DOUBT.
_PROOF, _DOUBT = 4.0, 2.0
# The same thresholds for a small table or board, whose size often matches the actions by mere chance.
_HINT, _NO_HINT = 2.0, 1.0
_FEW_TOKENS = 8
_REMEMBERED = 3_000  # the gain is summed over about this many recent steps
# On graphs, own terms must also make up this share of the advantages' variance, since a node's index seldom matters.
_SHARE_ON_GRAPHS = 0.1
_ILLEGAL = -1e9


class State(NamedTuple):
    """The network's encoding of a batch of observations, before any choice is made."""

    outputs: th.Tensor  # (batch, the head's outputs): the outputs that give V
    queries: th.Tensor  # (batch, choices, hidden)
    tokens: dict[Pick, th.Tensor]  # (batch, tokens, hidden), and zero for padding
    present: dict[Pick, th.Tensor]  # (batch, tokens)
    has_token: th.Tensor  # (batch, columns)
    own: th.Tensor  # (batch, columns): the part of the own terms that no earlier choice changes
    own_weights: th.Tensor  # (columns, hidden): the weights of the part that depends on earlier choices
    pointers: th.Tensor  # (choices, parts, hidden): the weights of the tokens' terms


class _Run(NamedTuple):
    """Consecutive choices with the same size and picks, which are computed together."""

    choices: slice
    columns: slice
    picks: tuple[Pick, ...]

    @property
    def n_options(self) -> int:
        return (self.columns.stop - self.columns.start) // (self.choices.stop - self.choices.start)

    def split(self, by_column: th.Tensor) -> th.Tensor:
        """(..., columns) -> (..., this run's choices, options)"""
        return by_column[..., self.columns].unflatten(-1, (-1, self.n_options))


class ChoiceNetwork(QHeadNetwork):
    """Computes V and each option's gap. A gap is a difference of advantages, and an advantage has up to three terms.

    1. A token term, from the token that the option may pick, for each list.
    2. A shared term, if each item of a list takes an action. It depends on the option's index, and all items share it.
    3. An "own term", from weights that belong to this option alone, as in an ordinary Q-network.

    Own terms tie an agent to the order and the length of its lists, but it needs them if the actions don't really pick
    tokens. So if ``picks`` is only a guess, own terms are always trained, but the agent acts on them only while they
    clearly improve its predictions on steps that it hasn't yet trained on.

    :param choices: each choice's number of options when the weights were made. Lists may have grown since.
    :param plain: makes each choice independent of the earlier ones, and always uses own terms
    """

    own_rows: th.Tensor  # (columns,): each column's row in ``own``, or 0 if it has none
    choice_rows: th.Tensor  # (choices,): each choice's row in ``pointers`` and ``identities``, or 0 if it has none
    # Decaying sums of the own terms' gains, and of the squared gains, squared own terms and squared advantages.
    running_gain: th.Tensor
    running_own: th.Tensor  # (1,): 1 while own terms are used. SB3 copies "running_" buffers to a target network.

    def __init__(self, *args: Any, choices: Any, picks: Any = False, plain: bool = False, **kwargs: Any) -> None:
        kwargs.pop("dueling", None)
        super().__init__(*args, **kwargs)
        self.built_for, self.given, self.plain = list(choices), picks, plain
        self.choices = Choices(self.action_space)
        extractor: Any = self.features_extractor
        self.wiring = wiring = wire(picks, extractor, self.choices)
        self._check_sizes()
        self.runs, self.steps = self._runs(together=True), self._runs(together=False)

        n_features = [self.features_dim, *self.net_arch][-1]
        self.q_net[-1] = nn.Linear(n_features, _HIDDEN + self.head.n_outputs)
        for parameter in self.q_net[-1].parameters():
            parameter.data[_HIDDEN:] *= 0.01
        width = extractor.config.width if wiring.picked or wiring.acting else 0
        self.from_option = nn.ModuleDict({str(part): nn.Linear(width, _HIDDEN) for part in wiring.picked})
        self.from_item = nn.ModuleDict({str(part): nn.Linear(width, _HIDDEN, bias=False) for part in wiring.acting})
        # Row 0 of these two is common to all choices.
        self.pointers = nn.Parameter(th.zeros(1 + len(choices), len(wiring.picked), _HIDDEN))
        self.pointers.data[0].normal_(std=0.01)
        self.identities = nn.Parameter(th.zeros(1 + len(choices), _HIDDEN))
        self.own = nn.Parameter(th.zeros(1 + sum(choices), n_features + _HIDDEN + 1))
        self.shared = nn.Parameter(th.zeros(1 + choices[0], _HIDDEN + 1)) if wiring.acting else None
        if len(choices) > 1 or wiring.acting:
            self.own_embeddings = nn.Parameter(th.randn(len(self.own), _HIDDEN))
            self.shared_embeddings = nn.Parameter(th.randn(1 + choices[0], _HIDDEN))
            self.from_earlier = nn.Parameter(th.zeros(_HIDDEN, _HIDDEN))

        self.register_buffer("own_rows", self._own_rows(), persistent=False)
        numbers = th.arange(len(self.choices)) + 1
        self.register_buffer("choice_rows", numbers * (numbers <= len(choices)), persistent=False)
        self.guesses = not all(wiring.sure) and bool(wiring.picked or wiring.acting)
        self.register_buffer("running_gain", th.zeros(4))
        referred = [extractor.tokenizers[part] for part in (*wiring.picked, *wiring.acting)]
        self.least_share = _SHARE_ON_GRAPHS * all(isinstance(each, GraphTokenizer) for each in referred)
        needs_proof = any(each.varies or each.n_tokens > _FEW_TOKENS for each in referred)
        self.to_begin, self.to_go_on = (_PROOF, _DOUBT) if needs_proof else (_HINT, _NO_HINT)
        self.register_buffer("running_own", th.full((1,), float(plain)))

    def _check_sizes(self) -> None:
        sizes, tokenizers = self.choices.sizes.tolist(), getattr(self.features_extractor, "tokenizers", [])
        may_multiply = any(tokenizers[part].varies for part in self.wiring.acting)
        may_grow = [any(tokenizers[pick.part].varies for pick in picks) for picks in self.wiring.picks]
        if (len(sizes) != len(self.built_for) and not may_multiply) or any(
            size != before and not grows for size, before, grows in zip(sizes, self.built_for, may_grow, strict=False)
        ):
            raise ValueError(
                f"The network is for choices of sizes {self.built_for}, not {sizes}. "
                "Only those that refer to a list or a graph can change"
            )

    def _runs(self, together: bool) -> list[_Run]:
        sizes, wiring = self.choices.sizes.tolist(), self.wiring
        runs, column = [], 0
        for _, group in groupby(
            range(len(sizes)), lambda k: (sizes[k], wiring.picks[k], wiring.sure[k], together or k)
        ):
            members = list(group)
            first, n_columns = members[0], len(members) * sizes[members[0]]
            runs.append(_Run(slice(first, members[-1] + 1), slice(column, column + n_columns), wiring.picks[first]))
            column += n_columns
        return runs

    def _own_rows(self) -> th.Tensor:
        rows = th.zeros(self.choices.n_columns, dtype=th.long)
        first = 1
        for step, before in zip(self.steps, self.built_for, strict=False):
            own, built = rows[step.columns], first + th.arange(before)
            leading = max((pick.first for pick in step.picks), default=0)
            trailing = max((len(own) - pick.first - pick.n_tokens for pick in step.picks), default=0)
            last = max(min(max(_LAST, trailing), before - leading, len(own) - leading), 0)
            front = min(before, len(own)) - last
            own[:front], own[len(own) - last :] = built[:front], built[before - last :]
            first += before
        return rows

    def encode(self, obs: PyTorchObs) -> State:
        extractor: Any = self.features_extractor
        tokens, present = {}, {}
        if self.wiring.picked or self.wiring.acting:
            obs = obs if self.starts is None else from_zero(obs, self.starts)
            parts = extractor.tokenize(preprocess_obs(obs, self.observation_space, self.normalize_images))
            encoded, valid = extractor.encode(parts)
            features, lengths = extractor.read(parts, encoded, valid), [part.values.shape[1] for part in parts]
            valid = th.ones_like(encoded[..., 0], dtype=th.bool) if valid is None else valid
            tokens, present = dict(enumerate(encoded.split(lengths, 1))), dict(enumerate(valid.split(lengths, 1)))
        else:
            features = self.extract_features(obs, extractor)
        features = self.q_net[:-1](features) if self.net_arch else features
        context, outputs = self.q_net[-1](features).float().split([_HIDDEN, self.head.n_outputs], dim=-1)

        queries = context[:, None] + self._by_choice(self.identities)
        for part in self.wiring.acting:
            items = self.from_item[str(part)](tokens[part]) * present[part][..., None]
            queries = queries + F.pad(items, (0, 0, 0, len(self.choices)))[:, : len(self.choices)]
        options = {
            part: self.from_option[str(part)](tokens[part]).float() * present[part][..., None]
            for part in self.wiring.picked
        }
        picks = dict.fromkeys(pick for run in self.runs for pick in run.picks)
        picked = {pick: options[pick.part][:, : pick.n_tokens] for pick in picks}
        seen = {pick: present[pick.part][:, : pick.n_tokens] for pick in picks}

        weights = self._own_weights()[self.own_rows] * (self.own_rows > 0)[:, None]
        by_features, by_hidden, biases = weights.split([features.shape[1], _HIDDEN, 1], dim=-1)
        with th.autocast(outputs.device.type, enabled=False):
            own = F.linear(features.float(), by_features, biases[:, 0])
        has_token = th.cat([_has_token(run, seen, own) for run in self.runs], dim=1)
        return State(outputs, queries, picked, seen, has_token, own, by_hidden, self._by_choice(self.pointers))

    def _by_choice(self, table: th.Tensor) -> th.Tensor:
        """Each choice's row of the table: the common row 0 plus a zero-mean offset. A new choice gets just row 0."""
        common, own = table[:1], table[1:]
        if self.wiring.acting and all(self.wiring.sure):
            return common.expand(len(self.choices), *common.shape[1:])
        return th.cat([common, common + own - own.mean(dim=0)])[self.choice_rows]

    def _own_weights(self) -> th.Tensor:
        """The own terms' weights. If items act, their mean over choices is removed, and left to the shared term."""
        if self.shared is None:
            return self.own
        by_choice = self.own[1:].unflatten(0, (len(self.built_for), -1))
        return F.pad((by_choice - by_choice.mean(dim=0)).flatten(0, 1), (0, 0, 1, 0))

    def _advantages(self, state: State, run: _Run, queries: th.Tensor, with_own: th.Tensor) -> th.Tensor:
        """The advantages of a run's options, (versions, batch, choices, options).

        :param queries: (batch, choices, hidden), or (versions, batch, choices, hidden)
        :param with_own: (versions,), true for a version that uses all own terms
        """
        hidden, size = queries.relu(), run.n_options
        weights = state.own_weights[run.columns].unflatten(0, (-1, size))  # (choices, options, hidden)
        own = run.split(state.own) + th.einsum("...kh,koh->...ko", hidden, weights)
        advantages = own * self._has_own(state, run, with_own)
        for pick in run.picks:
            pointer = state.pointers[run.choices, self.wiring.picked.index(pick.part), None]  # (choices, 1, hidden)
            picked = ((queries[..., None, :] + state.tokens[pick][:, None]).relu_() * pointer).sum(dim=-1)
            advantages = advantages + F.pad(picked * state.present[pick][:, None], (pick.first, size))[..., :size]
        if self.shared is not None:
            numbers = self.own_rows[:size]
            weights = self.shared[numbers] * (numbers > 0)[:, None]
            shared = F.linear(hidden, weights[:, :-1], weights[:, -1])
            advantages = advantages + (shared * ~run.split(state.has_token) if all(self.wiring.sure) else shared)
        return advantages

    def _has_own(self, state: State, run: _Run, with_own: th.Tensor) -> th.Tensor:
        """Which options use their own term, (versions, batch, choices, options). Those with no other term always do."""
        has_other = run.split(state.has_token) | (self.shared is not None)
        return ~has_other | (with_own[:, None, None, None] & (not self.wiring.sure[run.choices.start]))

    def _traces(self, state: State, run: _Run, options: th.Tensor, with_own: th.Tensor) -> th.Tensor:
        """Embeds the chosen ``options`` (batch, choices) for later choices: (versions, batch, choices, hidden)."""
        traces = state.queries[:, run.choices]
        for pick in run.picks:
            tokens = state.tokens[pick]
            is_chosen = (options - pick.first)[..., None] == th.arange(tokens.shape[1], device=options.device)
            traces = traces + is_chosen.float() @ tokens
        if self.shared is not None and not (run.picks and all(self.wiring.sure)):
            traces = traces + F.embedding(self.own_rows[options], self.shared_embeddings)
        rows = self.own_rows[self.options[run.choices, 0] + options]
        has_own = self._has_own(state, run, with_own).gather(-1, options[..., None].expand(len(with_own), -1, -1, -1))
        return (traces + F.embedding(rows, self.own_embeddings) * has_own).relu() @ self.from_earlier

    def gaps(self, state: State, columns: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
        """The gaps of all options, given the options that earlier choices took: (versions, batch, columns).

        The first version uses all own terms. If ``picks`` is a guess, a second version does without the optional ones.

        :param columns: (batch, choices), the columns of the options that were taken
        """
        with_own, queries = th.arange(1 + self.guesses, device=columns.device) == 0, state.queries
        if len(self.choices) > 1:
            options = columns - self.options[:, 0]
            traces = th.cat([self._traces(state, run, options[:, run.choices], with_own) for run in self.runs], dim=2)
            counts = th.arange(len(self.choices), device=columns.device).clamp(min=1)[:, None]
            queries = queries + (traces.cumsum(dim=2) - traces) / counts
        gaps = []
        for run in self.runs:
            advantages = self._advantages(state, run, queries[..., run.choices, :], with_own)
            gaps.append((_legal(advantages, run, masks).amax(dim=-1, keepdim=True) - advantages).flatten(2))
        return th.cat(gaps, dim=2)

    def _greedy_gaps(self, state: State, masks: th.Tensor | None) -> th.Tensor:
        """The gaps of all options, (batch, columns), given that each earlier choice takes its best legal option."""
        gaps, earlier = [], th.zeros_like(state.queries[:, :1])
        with_own = self.running_own > 0
        for k, step in enumerate(self.steps):
            advantages = self._advantages(state, step, state.queries[:, step.choices] + earlier / max(k, 1), with_own)[
                0
            ]
            best, option = _legal(advantages, step, masks).max(dim=-1)
            gaps.append(best - advantages[:, 0])
            if k + 1 < len(self.steps):
                earlier = earlier + self._traces(state, step, option, with_own)[0]
        return th.cat(gaps, dim=1)

    def forward(self, obs: PyTorchObs, masks: th.Tensor | None = None) -> th.Tensor:
        """Each option's Q-value (batch, columns), assuming that the other choices take their best legal options."""
        state = self.encode(obs)
        with th.autocast(state.outputs.device.type, enabled=False):  # bfloat16 would round small gaps away
            if self.plain:
                with_own = self.running_own > 0
                each = [self._advantages(state, run, state.queries[:, run.choices], with_own) for run in self.runs]
                return state.outputs + th.cat([advantages[0].flatten(1) for advantages in each], dim=1)
            gaps = self._greedy_gaps(state, masks)
            return self._with_habit(self.values(state.outputs)[:, None] + self.lead(gaps, masks) - gaps)

    def lead(self, gaps: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
        """How far the best action's value lies above V: (..., columns) -> (..., 1).

        With one choice, V is the mean value of the legal actions, as in a dueling network. A bad outcome then lowers
        the advantage of the action that was thought best, and not only V. With several choices the lead is 0, since
        their leads would drift without bound.
        """
        if len(self.choices) > 1:
            return th.zeros_like(gaps[..., :1])
        legal = th.ones_like(gaps) if masks is None else masks
        return th.where(legal > 0, gaps, 0).sum(dim=-1, keepdim=True) / legal.sum(dim=-1, keepdim=True).clamp(min=1)

    def outputs(self, obs: PyTorchObs) -> th.Tensor:
        """The head's outputs for V, (batch, outputs). In this network, actions have no head outputs of their own."""
        return self.q_net(self.extract_features(obs, self.features_extractor)).float()[:, _HIDDEN:]

    @th.no_grad()
    def weigh(self, evidence: th.Tensor, is_new: th.Tensor) -> None:
        """Accumulates the evidence for own terms, and decides whether the agent acts on them.

        :param evidence: (3, batch): how much own terms lower the loss, what they add to Q, and V - Q
        :param is_new: (batch,), true for samples that haven't been trained on. Only these count, since on the others
            overfitting would look like a gain.
        """
        evidence = th.where(is_new & evidence.isfinite().all(dim=0), evidence, 0)
        decay = (-is_new.sum() / _REMEMBERED).exp()
        self.running_gain.mul_(th.stack([decay, *[decay**2] * 3]))
        gain, noise, own, whole = self.running_gain.add_(th.cat([evidence[:1], evidence.square()]).sum(dim=1))
        is_clear = gain > th.where(self.running_own > 0, self.to_go_on, self.to_begin) * noise.sqrt()
        self.running_own.copy_(is_clear & (own >= self.least_share * whole))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {**super()._get_constructor_parameters(), "choices": self.built_for, "picks": self.given}


def _legal(advantages: th.Tensor, run: _Run, masks: th.Tensor | None) -> th.Tensor:
    return advantages if masks is None else advantages.masked_fill(~run.split(masks), _ILLEGAL)


def _has_token(run: _Run, present: dict[Pick, th.Tensor], like: th.Tensor) -> th.Tensor:
    """Which of the run's options have a token that is present, (batch, the run's columns)."""
    size = run.n_options
    has_token = th.zeros_like(like[:, :size], dtype=th.bool)
    for pick in run.picks:
        has_token = has_token | F.pad(present[pick], (pick.first, size))[:, :size]
    return has_token.repeat(1, run.choices.stop - run.choices.start)
