"""Cycles in which n-step returns shorten and the discount rises, after BBF (Schwarzer et al., arXiv 2305.19452).

Long, uncorrected returns teach a fresh network quickly, but blame an action for the mistakes that follow it. So they
are used only until the last cycle has finished annealing. From then on, a return stops before any later action that is
clearly worse than the best.
"""

from typing import NamedTuple

import torch as th
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dtqn.learning.settings import DTQNSettings

_LAST_RESET = 0.45  # as a share of the run; the last cycle is the longest, since its network is the one that is kept
_ANNEALING = 0.55  # the share of each cycle over which n_steps and gamma anneal
_FACTOR = 3  # a cycle starts with n_steps and 1 - gamma this many times larger
# A network that has trained on each step many times has small TD errors, and its gaps are mostly noise. Cutting returns
# at a gap of just one mean TD error, or adding such gaps back to the returns, would then inflate its Q-values.
_TOLERANCE = 4  # in mean TD errors
_SHRINK = 0.5  # how far a reset moves the layers before the dense ones towards fresh weights
_FULL_DECAY = 500_000  # steps; past this many, an agent has less need of weight decay


class Horizon(NamedTuple):
    """The parameters of an update's n-step returns."""

    n_steps: int
    gamma: float
    tolerance: float | None  # a return stops before an action whose gap is larger; with None it never stops early
    gap_share: float = 0.0  # the share of a smaller gap that is added back to the return


def cycle_at(n_cycles: int, done: float) -> tuple[int, float]:
    """Returns the cycle's index, and the share of that cycle that is done, when the share ``done`` of the run is."""
    last_start = _LAST_RESET if n_cycles > 1 else 0.0
    if done >= last_start:
        return n_cycles - 1, (done - last_start) / (1 - last_start)
    cycle, within = divmod(done / last_start * (n_cycles - 1), 1)
    return int(cycle), within


def horizon_at(settings: DTQNSettings, done: float, usual_error: float) -> Horizon:
    """:param done: the share of the run that is done"""
    if not settings.annealing_cycles:
        # Advantage learning (gap_weight) has widened the gaps, so only a share of each gap is a true cost.
        return Horizon(settings.n_steps, settings.gamma, usual_error, gap_share=1 - settings.gap_weight)
    cycle, within = cycle_at(settings.annealing_cycles, done)
    if cycle == settings.annealing_cycles - 1 and within >= _ANNEALING:
        return Horizon(settings.n_steps, settings.gamma, _TOLERANCE * usual_error)
    factor = _FACTOR ** max(1 - within / _ANNEALING, 0)
    return Horizon(round(settings.n_steps * factor), max(1 - (1 - settings.gamma) * factor, 0), tolerance=None)


def fade_weight_decay(optimizer: th.optim.Optimizer, steps: int) -> None:
    """Lowers the weight decay as the agent's steps add up.

    Strong decay keeps a network from overfitting few steps. With many steps, it keeps the network from becoming exact.
    """
    if steps > _FULL_DECAY and (full := optimizer.defaults.get("weight_decay")):
        for group in optimizer.param_groups:
            group["weight_decay"] = full * (_FULL_DECAY / steps) ** 4


@th.no_grad()
def reset_network(policy: DQNPolicy) -> None:
    """Reinitialises the dense layers and the head, and moves the earlier layers partway towards fresh weights.

    A network learns more from its replay buffer if it starts afresh.
    """
    fresh = dict(policy.make_q_net().named_parameters())
    for network in (policy.q_net, policy.q_net_target):
        for name, parameter in network.named_parameters():
            is_early = name.startswith("features_extractor.") and ".dense." not in name
            parameter.lerp_(fresh[name], _SHRINK if is_early else 1.0)
    policy.optimizer.state.clear()
