"""Work that depends on a batch's values. It is done on the host, so that an update needn't wait for a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dtqn.nets.grids import GridTokenizer
from sb3_dtqn.nets.player import PlayerDTQNExtractor
from sb3_dtqn.nets.rows import RowTokenizer
from sb3_dtqn.nets.sprites import SpriteDTQNExtractor
from sb3_dtqn.nets.structured import DictDTQNExtractor, GridDTQNExtractor, RowDTQNExtractor, TokenDTQNExtractor
from sb3_dtqn.nets.tokens import Tokenizer
from sb3_dtqn.replay.trajectories import Trajectories
from sb3_dtqn.spaces import ListSpace, parts_of

_MOST_PAIRS = 2**19  # token pairs in one pass. Each takes about 200 bytes, and smaller passes are no slower.
_OURS = (
    DictDTQNExtractor,
    GridDTQNExtractor,
    PlayerDTQNExtractor,
    RowDTQNExtractor,
    SpriteDTQNExtractor,
    TokenDTQNExtractor,
)


def cut_padding(policy: DQNPolicy, trajectories: Trajectories, step: int) -> Trajectories:
    """Drops the rows of lists that no observation of the batch uses, keeping a multiple of ``step`` rows."""
    return trajectories._replace(
        observations=without_padding(policy, trajectories.observations, step),
        next_observations=without_padding(policy, trajectories.next_observations, step),
    )


def without_padding(policy: DQNPolicy, observations: Any, step: int = 1) -> Any:
    tokenizers = _tokenizers(policy.q_net.features_extractor)
    if None in tokenizers:
        return tokenizers[None].cut_padding(observations, step)
    if not tokenizers:
        return observations
    return {**observations, **{key: each.cut_padding(observations[key], step) for key, each in tokenizers.items()}}


def takes_cut_lists(policy: Any) -> bool:
    """Whether every list of the observations is read by a tokenizer that needs no padding."""
    tokenizers = _tokenizers(policy.q_net.features_extractor) if hasattr(policy, "q_net") else {}
    lists = [key or None for key, part in parts_of(policy.observation_space).items() if isinstance(part, ListSpace)]
    return all(key in tokenizers and tokenizers[key].varies for key in lists)


def pieces(policy: DQNPolicy, batch_size: int, *observations: Any) -> list[slice]:
    """Slices that split a batch so that attention over long lists fits in memory. Most batches stay whole."""
    tokenizers = _tokenizers(policy.q_net.features_extractor)
    n_tokens = 1
    if any(isinstance(each, RowTokenizer) or each.n_links for each in tokenizers.values()):
        for batch in observations:
            counts = (each.count_tokens(batch if key is None else batch[key]) for key, each in tokenizers.items())
            n_tokens = max(n_tokens, sum(counts))
    size = max(_MOST_PAIRS // n_tokens**2, 1)
    return [slice(start, start + size) for start in range(0, batch_size, size)]


def rows_of(values: Any, rows: slice | np.ndarray) -> Any:
    """Selects rows of an array, or of each array in a dict or a named tuple."""
    if isinstance(values, dict):
        return {key: part[rows] for key, part in values.items()}
    if isinstance(values, tuple):
        return type(values)(*(rows_of(part, rows) for part in values))
    return None if values is None else values[rows]


@contextmanager
def codes_checked(policy: DQNPolicy, trajectories: Trajectories) -> Iterator[None]:
    """Checks on the host that grid codes are in range, and skips the tokenizers' own GPU check inside the block."""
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
    """The extractor's tokenizers by key. A subclass gives none, since it may change observations before tokenizing."""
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
