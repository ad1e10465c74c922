"""What ``sb3-dtqn tune`` varies. A trial is a whole config entry, so the best one can be written out as it ran."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch as th
from optuna import Trial

from sb3_dtqn.agents.describe import count_parameters
from sb3_dtqn.nets.block import GATES
from sb3_dtqn.nets.extractors import DCQNSettings
from sb3_dtqn.nets.settings import Blocks
from sb3_dtqn.sb3.models import arguments_of

Entry = dict[str, Any]

HEADS = (1, 2, 4, 8)  # every candidate width is a multiple of the largest head count
_LOSS_RULES: dict[str, Entry] = {
    "huber": {"initial_loss": "huber", "flat_tolerance": 0.0},
    "mse": {"initial_loss": "mse", "spike_ratio": 1e30},
    "auto": {},
}


class SearchSpace:
    """The search space around one config entry.

    :param model: the untrained model of that entry
    :param max_parameters: the cap on a Q-network's size; by default twice the entry's own
    """

    def __init__(self, entry: Entry, algo: str, model: Any, max_parameters: int | None) -> None:
        self.entry, self.algo, self.network = entry, algo, model.q_net
        self.own_settings = model.policy.features_extractor_kwargs
        self.config = getattr(self.network.features_extractor, "config", None)
        self.max_parameters = count_parameters(self.network) * 2 if max_parameters is None else max_parameters
        # The shape is one categorical choice among those within the size limit, so no trial is wasted on an invalid
        # network.
        sizes = {name: (shape, self._count(shape)) for name, shape in self._shapes()}
        self.shapes = {name: shape for name, (shape, size) in sizes.items() if size <= self.max_parameters}
        if not self.shapes:
            smallest = min(size for _, size in sizes.values())
            raise ValueError(f"No network fits --max-parameters {self.max_parameters}: the smallest has {smallest}")

    def _shapes(self) -> Iterator[tuple[str, Entry]]:
        """The candidate shapes, by name: settings of our extractor, or a ``net_arch`` if the extractor isn't ours."""
        shapes: list[Entry]
        if isinstance(self.config, Blocks):
            least = max(self.config.depth - 1, 1)
            depths = range(least, least + 3) if self.config.depth else [0]  # an ablation keeps its depth of 0
            shapes = [
                {"width": _scaled(self.config.width, wide), "depth": depth, "dense": _all_scaled(self.config.dense, by)}
                for wide, depth, by in product((0.5, 1, 1.5, 2), depths, (0.5, 1, 2))
            ]
        elif isinstance(self.config, DCQNSettings):
            shapes = [
                {
                    "stem": [[_scaled(channels, wide), *rest] for channels, *rest in self.config.stem],
                    "dense": _all_scaled(self.config.dense, by),
                }
                for wide, by in product((0.5, 1, 1.5, 2), (0.5, 1, 2))
            ]
        else:
            shapes = [{"net_arch": self.network.net_arch}]
            shapes += [{"net_arch": [width] * depth} for width, depth in product((32, 64, 128, 256), (1, 2))]
        return ((" ".join(f"{name}={value}" for name, value in shape.items()), shape) for shape in shapes)

    def _count(self, shape: Entry) -> int:
        arguments = arguments_of(self.network)
        with th.device("meta"):
            if self.config is None:
                arguments.update(shape)
            else:
                largest_gate = {"gate": "gru"} if isinstance(self.config, Blocks) else {}
                settings = {**self.own_settings, **shape, **largest_gate, **({"heads": 1} if largest_gate else {})}
                extractor = type(self.network.features_extractor)(self.network.observation_space, **settings)
                arguments.update(features_extractor=extractor, features_dim=extractor.features_dim)
            return count_parameters(type(self.network)(**arguments))

    def sample(self, trial: Trial) -> Entry:
        entry = {**self.entry, "policy_kwargs": self._sample_network(trial)}
        rate = trial.suggest_float("learning_rate", 3e-5, 3e-3, log=True)
        entry["learning_rate"] = f"lin_{rate}" if str(entry.get("learning_rate")).startswith("lin_") else rate
        entry["target_update_interval"] = trial.suggest_int("target_update_interval", 100, 10_000, log=True)
        entry["n_steps"] = trial.suggest_categorical("n_steps", (1, 3, 5, 10))
        entry["gamma"] = 1 - 1 / trial.suggest_int("horizon", 10, 1_000, log=True)
        entry["batch_size"] = trial.suggest_categorical("batch_size", (32, 64, 128))
        # A larger gap_weight widens the gaps between Q-values, which a fixed value_range might not hold.
        if self.algo == "dtqn" and entry.get("value_range") in (None, "auto"):
            entry["gap_weight"] = trial.suggest_float("gap_weight", 0, 0.9)

        callbacks = entry["callback"] = _callback_list(entry.get("callback"))
        self._sample_loss(trial, entry, _settings_of(callbacks, "LossSwitchCallback", "DTQNCallback"))
        if (by_game := _settings_of(callbacks, "EpisodeEpsilonCallback", "DTQNCallback")) is not None:
            by_game["decay_episodes"] = trial.suggest_int("decay_episodes", 30, 10_000, log=True)
        else:
            entry["exploration_fraction"] = trial.suggest_float("exploration_fraction", 0.02, 0.5, log=True)
        return entry

    def _sample_network(self, trial: Trial) -> Entry | str:
        added = dict(self.shapes[trial.suggest_categorical("shape", list(self.shapes))])
        if isinstance(self.config, Blocks) and self.config.depth:
            added["heads"] = trial.suggest_categorical("heads", HEADS)
            added["gate"] = trial.suggest_categorical("gate", list(GATES))
        if self.config is not None:
            added = {"features_extractor_kwargs": {**self.own_settings, **added}}
        own = self.entry.get("policy_kwargs", {})
        return f"{{**{own}, **{added!r}}}" if isinstance(own, str) else {**own, **added}  # the zoo evals a string

    def _sample_loss(self, trial: Trial, entry: Entry, switch: Entry | None) -> None:
        choices = [*_LOSS_RULES, *(["hl_gauss"] if entry.get("loss") == "hl_gauss" else [])]
        if entry.get("value_range") == "auto":  # the other losses would train on unscaled rewards
            choices = ["hl_gauss"]
        loss = trial.suggest_categorical("loss", choices)
        if switch is not None:
            for name in ("initial_loss", "flat_tolerance", "spike_ratio"):
                switch.pop(name, None)
            switch.update(_LOSS_RULES[loss])
        elif self.algo == "dqn":
            entry["callback"].insert(0, {"sb3_dtqn.LossSwitchCallback": dict(_LOSS_RULES[loss])})
        elif loss != "hl_gauss":
            entry.update(loss=loss, value_range=None, n_bins=51)  # n_bins at its default avoids a warning


def _scaled(width: int, factor: float) -> int:
    return max(round(width * factor / HEADS[-1]), 1) * HEADS[-1]


def _all_scaled(widths: Any, factor: float) -> list[int]:
    return [_scaled(width, factor) for width in widths]


def _callback_list(setting: Any) -> list[dict[str, Entry]]:
    """A copy of the zoo's ``callback`` setting, with each item in the form ``{name: arguments}``."""
    items = setting if isinstance(setting, list) else [setting] if setting else []
    return [{item: {}} if isinstance(item, str) else {key: dict(item[key]) for key in item} for item in items]


def _settings_of(callbacks: list[dict[str, Entry]], *names: str) -> Entry | None:
    found = (settings for item in callbacks for path, settings in item.items() if path.split(".")[-1] in names)
    return next(found, None)
