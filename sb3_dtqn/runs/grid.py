"""A study's folder: its settings, and a subfolder for each run of configs x games x seeds."""

import hashlib
import json
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Any

from sb3_dtqn.checks import NewerFormatError, check_choice, check_format
from sb3_dtqn.config.entry import Entry
from sb3_dtqn.config.lookup import is_atari
from sb3_dtqn.config.packaged import ALGORITHMS
from sb3_dtqn.config.spec import RunSpec
from sb3_dtqn.config.values import from_json, to_json
from sb3_dtqn.files import atomic_write
from sb3_dtqn.migrations.sprites import upgrade_sprites
from sb3_dtqn.runs.folder import RunFolder
from sb3_dtqn.typed import as_type

FORMAT = 2
SETTINGS_FILE = "study.json"
_TRIED_GAMES = 3


@dataclass(frozen=True)
class Grid:
    """Everything that determines a study's results. It leaves out how many cores or machines run the study."""

    configs: dict[str, dict[str, Any]]  # by name: its "algo", and its "entries" by environment
    envs: list[str]
    seeds: list[int]
    gym_packages: list[str]
    vec_env: str
    eval_freq: int
    eval_episodes: int
    held_episodes: int
    epsilon: float
    max_steps: int
    minutes: float | None = None  # for each run, in place of its entry's n_timesteps
    clock: str = "wall"
    preset: str | None = None
    opening: bool = False  # whether scored Atari games open with random actions

    def kind(self, config: str, env: str) -> tuple[str, str]:
        """A key that groups jobs, so that a dry run tries only one of each group.

        In a study of many games, all Atari games with the same settings share a key.
        """
        many = len(self.envs) > _TRIED_GAMES and is_atari(env)
        return config, repr(self.configs[config]["entries"][env]) if many else env

    def begun(self, root: Path) -> list["Job"]:
        return [job for job in self.jobs(root) if job.run]

    def flags(self, job: "Job") -> dict[str, Any]:
        run = dict(env=job.env, algo=self.configs[job.config]["algo"], seed=job.seed, conf_file=job.config)
        return {**RunSpec.among(vars(self)), **run, "log_folder": str(job.folder)}

    def spec(self, job: "Job", **options: Any) -> RunSpec:
        return RunSpec(entry=Entry.stored(self.configs[job.config]["entries"][job.env]), **self.flags(job), **options)

    @classmethod
    def read(cls, root: Path) -> "Grid":
        path = root / SETTINGS_FILE
        try:
            settings = from_json(json.loads(path.read_bytes()))
            version = settings.pop("format")
            check_format(f"The study in {root}", version, FORMAT)
            grid = as_type(cls, settings)
            for name, env in product(grid.configs, grid.envs):
                if "algo" not in grid.configs[name] or env not in grid.configs[name].get("entries", ()):
                    raise ValueError(f"{name} lacks its algo, or its entry for {env}")
                check_choice(f"{name}'s algo", grid.configs[name]["algo"], ALGORITHMS)
                if version < 2:
                    entries = grid.configs[name]["entries"]
                    entries[env] = upgrade_sprites(entries[env], env)
            return grid
        except NewerFormatError:
            raise
        except (ValueError, AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged ({error}): restore it, or use another folder") from error

    def write(self, root: Path) -> None:
        with atomic_write(root / SETTINGS_FILE) as file:
            file.write(json.dumps({"format": FORMAT, **to_json(asdict(self))}, indent=1).encode())

    def jobs(self, root: Path) -> list["Job"]:
        """All jobs, ordered by seed, so that a study that is stopped early still covers every config and game."""
        return [Job(root, config, env, seed) for seed, env, config in product(self.seeds, self.envs, self.configs)]


@dataclass(frozen=True)
class Job:
    root: Path
    config: str
    env: str
    seed: int

    def __str__(self) -> str:
        return f"{self.config} on {self.env}, seed {self.seed}"

    @property
    def folder(self) -> Path:
        """The zoo's log folder for this one run."""
        return self.root / "runs" / folder_name(self.config) / folder_name(self.env) / f"seed_{self.seed}"

    @property
    def run(self) -> Path | None:
        return max(RunFolder.under(self.folder), default=None)

    @property
    def scores(self) -> Path:
        """The scores file. It is written last, so it marks the job as finished."""
        return self.folder / "scores.json"

    @property
    def error(self) -> Path:
        return self.folder / "error.txt"

    @property
    def failed(self) -> bool:
        """Whether the job left an error and no scores. Scores mean that the error came from an earlier try."""
        return self.error.exists() and not self.scores.exists()

    @property
    def progress(self) -> Path:
        return self.folder / "progress.txt"


def folder_name(name: object) -> str:
    return str(name).replace("/", "-").replace("\\", "-")


_GAME_SETTINGS = ("env_wrapper", "vec_env_wrapper", "env_kwargs")


def baselines_path(grid: Grid, job: Job) -> Path:
    """The file of baseline scores, which is shared by all jobs that play the same game under the same wrappers."""
    entry = grid.configs[job.config]["entries"][job.env]
    game = json.dumps(to_json([job.env, *map(entry.get, _GAME_SETTINGS)]), sort_keys=True)
    return job.root / "baselines" / f"{job.folder.parent.name}-{hashlib.sha256(game.encode()).hexdigest()[:8]}.json"
