"""What must look at a batch's values. It is done on the host, where that doesn't make an update wait for a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch as th
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dtqn.nets.grids import GridTokenizer
from sb3_dtqn.nets.sprites import SpriteDTQNExtractor
from sb3_dtqn.nets.structured import DictDTQNExtractor, GridDTQNExtractor, RowDTQNExtractor, TokenDTQNExtractor
from sb3_dtqn.nets.tokens import Tokenizer
from sb3_dtqn.replay.trajectories import Trajectories

_OURS = (DictDTQNExtractor, GridDTQNExtractor, RowDTQNExtractor, SpriteDTQNExtractor, TokenDTQNExtractor)


def cut_padding(policy: DQNPolicy, trajectories: Trajectories, step: int) -> Trajectories:
    """Leaves out the rows of lists that no observation uses. What is left is a multiple of ``step``."""
    tokenizers = _tokenizers(policy.q_net.features_extractor)

    def cut(observations: Any) -> Any:
        if None in tokenizers:
            return tokenizers[None].cut_padding(observations, step)
        return {**observations, **{key: each.cut_padding(observations[key], step) for key, each in tokenizers.items()}}

    if not tokenizers:
        return trajectories
    return trajectories._replace(
        observations=cut(trajectories.observations), next_observations=cut(trajectories.next_observations)
    )


@contextmanager
def codes_checked(policy: DQNPolicy, trajectories: Trajectories) -> Iterator[None]:
    """Raises for a grid's code that is out of range, and for this long spares the tokenizers their own check."""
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


def _tokenizers(extractor: Any) -> dict[str | None, Tokenizer]:
    """By key. A subclass may change an observation before its tokenizer sees it, and so is left to itself."""
    if type(extractor) not in _OURS:
        return {}
    keys = extractor.keys if isinstance(extractor, DictDTQNExtractor) else [None]
    return dict(zip(keys, extractor.tokenizers, strict=True))


def _coded_grids(extractor: Any) -> dict[str | None, GridTokenizer]:
    return {
        key: each
        for key, each in _tokenizers(extractor).items()
        if isinstance(each, GridTokenizer) and each.codes is not None and not each.offsets.is_cpu
    }
