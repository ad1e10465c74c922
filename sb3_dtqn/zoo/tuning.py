"""The zoo's tuner replaces ``policy_kwargs`` with its own. Under our launcher, it adds to the config's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from rl_zoo3 import exp_manager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_SAMPLER


def _merged(sampled: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    own = config.get("policy_kwargs", {})
    if isinstance(own, str):
        own = eval(own, vars(exp_manager))  # as the zoo reads this setting
    return {**sampled, "policy_kwargs": {**own, **sampled.get("policy_kwargs", {})}}


@contextmanager
def keep_network(algo: str, config: dict[str, Any]) -> Iterator[None]:
    sample = HYPERPARAMS_SAMPLER[algo]
    with patch.dict(HYPERPARAMS_SAMPLER, {algo: lambda *args: _merged(sample(*args), config)}):
        yield


def trial_hyperparams(manager: exp_manager.ExperimentManager, config: dict[str, Any]) -> dict[str, Any]:
    if not (manager.storage and manager.study_name):
        raise ValueError("--trial-id needs --storage and --study-name")
    return _merged(manager.load_trial(manager.storage, manager.study_name, manager.trial_id), config)
