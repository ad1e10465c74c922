"""All that a report knows of one run."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sb3_dtqn.config.entry import listed
from sb3_dtqn.evaluation.play import COLLAPSE_SHARE, Games

FINAL, DURING, TRAINING = SOURCES = ("final model", "last evaluation", "last training games")  # best first
TRAINING_GAMES = 20
STICKY = "repeat_action_probability"  # the emulator's argument


@dataclass
class Record:
    config: str
    env: str
    seed: int | None
    folder: str
    status: str = "not started"  # or "unfinished", "finished" or "failed"
    note: str = ""
    settings: Any = None  # what two runs must share to count as seeds of one config
    ambiguous: bool = False  # whether, on some game, the config's name stands for several different settings
    curve: np.ndarray = field(default_factory=lambda: np.zeros((0, 3)))  # the step, second and score of each game
    scores: dict[str, list[float]] = field(default_factory=dict)  # by source
    top_action_share: float | None = None
    capped: int = 0
    steps: int = 0
    parameters: int | None = None
    switches: list[dict[str, Any]] = field(default_factory=list)
    baselines: dict[str, Games] = field(default_factory=dict)
    steps_per_second: float | None = None
    seconds: float = 0.0  # training time by ``clock``, which the curve's seconds use too
    clock: str = "wall"
    cpu_seconds: float | None = None  # CPU time of training, if it used no GPU and all work could be counted
    controls: dict[str, list[float]] = field(default_factory=dict)  # the final model's scores, by the control's name
    scoring: str = ""  # what two final scores must share to be ranked together
    sprites: bool = False  # whether the agent saw sprites rather than pixels
    protocol: dict[str, float] = field(default_factory=dict)  # what published scores must share to be comparable
    evaluations: np.ndarray = field(default_factory=lambda: np.zeros((0, 2)))  # each evaluation's step and mean
    budget: str = ""  # in words
    atari: bool = False
    pixels: bool = False  # whether it saw an Atari game's screen
    opening: bool = False  # whether random actions began the final model's games
    env_changes: dict[str, Any] = field(default_factory=dict)  # the arguments that were changed for those games
    versions: dict[str, str] = field(default_factory=dict)  # of the software that trained it, by name
    hardware: str = ""
    algo: str = ""
    entry: dict[str, Any] = field(default_factory=dict)  # its config's entry, with the run's flags applied
    start: str = ""  # the agent that it began from, if any
    start_steps: int | None = None  # the steps for which that agent had trained
    attends: bool | None = None  # whether its tokens attend to each other; None if no model could be read

    @property
    def settings_lost(self) -> bool:
        return "sticky" not in self.protocol

    @property
    def changes(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in sorted(self.env_changes.items()))

    @property
    def wrappers(self) -> list[tuple[str, Any]]:
        """The class name and the arguments of each of the run's wrappers."""
        named: list[tuple[Any, Any]] = []
        for item in listed(self.entry.get("env_wrapper")) + listed(self.entry.get("vec_env_wrapper")):
            named += item.items() if isinstance(item, dict) else [(item, {})]
        return [(str(name).rpartition(".")[2].strip(), arguments or {}) for name, arguments in named]

    @property
    def collapsed(self) -> bool:
        return (self.top_action_share or 0) >= COLLAPSE_SHARE
