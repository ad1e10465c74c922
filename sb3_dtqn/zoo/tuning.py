"""The zoo's tuner replaces ``policy_kwargs`` with its own. Under our launcher, it adds to the config's."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import optuna
from optuna.storages.journal import JournalFileBackend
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


def open_storage(storage: str) -> str | optuna.storages.BaseStorage:
    """A database URL as it is, and a path as a journal file, which several processes can share."""
    if "://" in storage:
        return storage
    if not storage.endswith(".log"):
        raise ValueError(f"--storage takes a file ending in .log, or a URL such as sqlite:///study.db, not {storage}")
    Path(storage).parent.mkdir(parents=True, exist_ok=True)
    return optuna.storages.JournalStorage(JournalFileBackend(storage))


def trial_hyperparams(manager: exp_manager.ExperimentManager, config: dict[str, Any]) -> dict[str, Any]:
    if not (manager.storage and manager.study_name):
        raise ValueError("--trial-id needs --storage and --study-name")
    study = optuna.load_study(study_name=manager.study_name, storage=open_storage(manager.storage))
    if not 0 <= manager.trial_id < len(study.trials):  # type: ignore[operator]
        raise ValueError(f"The study has {len(study.trials)} trials, so there is no --trial-id {manager.trial_id}")
    if whole := study.trials[manager.trial_id].user_attrs.get("config"):  # type: ignore[index]  # from `sb3-dtqn tune`
        return whole
    return _merged(manager.load_trial(manager.storage, manager.study_name, manager.trial_id), config)
