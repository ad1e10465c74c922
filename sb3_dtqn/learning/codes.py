"""A grid's codes are checked on the host, where reading them doesn't make an update wait for a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch as th
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dtqn.nets.grids import GridTokenizer
from sb3_dtqn.nets.structured import DictDTQNExtractor, GridDTQNExtractor, TokenDTQNExtractor
from sb3_dtqn.replay.trajectories import Trajectories


@contextmanager
def codes_checked(policy: DQNPolicy, trajectories: Trajectories) -> Iterator[None]:
    """Raises for a code out of range, and for this long spares the tokenizers their own check."""
    online, target = (_coded_grids(network.features_extractor) for network in (policy.q_net, policy.q_net_target))
    states: Any = trajectories.observations, trajectories.next_observations
    spaces: Any = policy.observation_space
    for key, tokenizer in online.items():
        for state in states:
            grids, space = (state, spaces) if key is None else (state[key], spaces[key])
            tokenizer.check_codes(preprocess_obs(th.from_numpy(grids), space, policy.normalize_images))
    spared = [*online.values(), *target.values()]
    for tokenizer in spared:
        tokenizer.checked_on_host = True
    try:
        yield
    finally:
        for tokenizer in spared:
            tokenizer.checked_on_host = False


def _coded_grids(extractor: Any) -> dict[str | None, GridTokenizer]:
    """By key. A subclass may change an observation before its tokenizer sees it, and so is left to check its own."""
    if type(extractor) not in (GridDTQNExtractor, DictDTQNExtractor, TokenDTQNExtractor):
        return {}
    keys = extractor.keys if isinstance(extractor, DictDTQNExtractor) else [None]
    return {
        key: each
        for key, each in zip(keys, extractor.tokenizers, strict=True)
        if isinstance(each, GridTokenizer) and each.codes is not None and not each.offsets.is_cpu
    }
