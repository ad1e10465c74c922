"""What a run is."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import MappingProxyType
from typing import Any

from huggingface_sb3 import EnvironmentName

FORMAT = 1  # of what we add to a run folder
ENDLESS = 10**15  # the steps of a run that its minutes end
_LISTS = ("gym_packages", "wandb_tags", "extended_at")


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    """All that decides one run. ``checking.make_spec`` makes a checked one, and ``run.run`` runs it.

    The fields but ``settings`` have the names and meanings of the flags of ``sb3-dtqn train``, and are stored as such.

    :param settings: the config's entry, with every override folded in. It holds the budget, ``n_timesteps``.
    :param minutes: a budget of training time, by ``clock``, which takes the place of ``n_timesteps``
    """

    env: str
    algo: str
    settings: Mapping[str, Any]
    seed: int
    conf_file: str = ""  # where the settings came from
    variant: str = ""  # the config's name, if it carried overrides or a name of its own
    minutes: float | None = None
    clock: str = "wall"
    extended_at: tuple[int, ...] = ()  # the steps at which it was given a larger budget
    gym_packages: tuple[str, ...] = ()
    trained_agent: str = ""
    truncate_last_trajectory: bool = True

    vec_env: str = "dummy"
    device: str = "auto"
    num_threads: int = -1

    eval_freq: int = 25_000
    eval_episodes: int = 5
    n_eval_envs: int = 1
    eval_env_kwargs: Mapping[str, Any] = field(default_factory=dict)

    log_folder: str = "logs"
    uuid: bool = False
    save_freq: int = -1
    save_replay_buffer: bool = False
    tensorboard_log: str = ""
    log_interval: int = -1
    verbose: int = 1
    progress: bool = False
    track: bool = False
    wandb_project_name: str = "sb3"
    wandb_entity: str | None = None
    wandb_group: str | None = None
    wandb_tags: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in ("settings", "eval_env_kwargs"):
            object.__setattr__(self, name, MappingProxyType(copied(getattr(self, name) or {})))
        for name in _LISTS:
            object.__setattr__(self, name, tuple(getattr(self, name)))

    @property
    def n_timesteps(self) -> int:
        return int(self.settings["n_timesteps"]) if self.minutes is None else ENDLESS

    @property
    def env_name(self) -> str:
        """The id as it stands in a file's name."""
        return str(EnvironmentName(self.env))

    @property
    def runs_folder(self) -> Path:
        """Where it gets a numbered folder."""
        return Path(self.log_folder, self.algo)

    @classmethod
    def options_in(cls, flags: Mapping[str, Any]) -> dict[str, Any]:
        return {each.name: flags[each.name] for each in fields(cls) if each.name in flags}

    def as_flags(self) -> dict[str, Any]:
        """What ``args.yml`` holds, for a resume and for the zoo's own tools."""
        flags = {each.name: copied(getattr(self, each.name)) for each in fields(self) if each.name != "settings"}
        flags.update({name: list(flags[name]) for name in _LISTS})
        env_kwargs = copied(self.settings.get("env_kwargs"))
        steps = self.n_timesteps if self.minutes is None else -1
        return {**flags, "n_timesteps": steps, "env_kwargs": env_kwargs, "sb3_dtqn_format": FORMAT}


def copied(value: Any) -> Any:
    """New dicts and lists around the same leaves, which may be a user's live objects."""
    if type(value) is list:
        return [copied(item) for item in value]
    return {key: copied(item) for key, item in value.items()} if isinstance(value, Mapping) else value
