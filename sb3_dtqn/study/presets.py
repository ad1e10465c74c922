"""The field's Atari benchmarks as defaults for ``compare``, and where a study departs from them."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from sb3_dtqn.evaluation.benchmarks import ATARI_5, ATARI_100K
from sb3_dtqn.runs.grid import Grid

_STICKY = "repeat_action_probability"


@dataclass(frozen=True)
class Preset:
    title: str
    games: list[str]
    steps: int  # the length of the published runs
    defaults: dict[str, Any]  # for the flags that aren't given
    sticky: str  # what the published results do about sticky actions
    others: tuple[str, ...]  # the differences that no flag removes

    @property
    def envs(self) -> list[str]:
        return [f"{game}NoFrameskip-v4" for game in self.games]


PRESETS = {
    "atari-100k": Preset(
        "Atari-100k (Kaiser et al., arXiv 1903.00374), as Dopamine's atari_100k runs it",
        ATARI_100K.games,
        steps=100_000,
        defaults=dict(n_timesteps=100_000, eval_episodes=100, epsilon=0.001, max_steps=27_000),
        sticky="The published protocol has none.",
        others=(
            "Steps are summed over a config's n_envs environments. The published agents play in one.",
            "Wrappers are each config's own. Their no-ops and presses of FIRE at a reset aren't counted as steps.",
        ),
    ),
    "atari-5": Preset(
        "Atari-5 (Aitchison et al., arXiv 2210.02019)",
        ATARI_5.games,
        steps=50_000_000,  # as for Rainbow, whose results the report shows beside ours
        defaults=dict(max_steps=27_000),
        sticky="Atari-5 fixes only the games and their weights, and papers that use it differ. Compare like with like: "
        f"--env-kwargs {_STICKY}:0.25 gives the usual sticky actions.",
        others=(
            "The weights were fitted to published results, mostly of long runs. They may not suit a short one.",
            "We score the final model. Many published results are those of the best checkpoint.",
        ),
    ),
}


def with_preset(flags: dict[str, Any]) -> dict[str, Any]:
    """Fills in the flags that weren't given."""
    preset = PRESETS[flags["preset"]]
    defaults = {"env": preset.envs, **preset.defaults}
    if flags["minutes"] is not None or "n_timesteps" in (flags["hyperparams"] or {}):
        defaults.pop("n_timesteps", None)
    unset = {name for name in defaults if flags[name] is None or (name == "n_timesteps" and flags[name] == -1)}
    return {**flags, **{name: defaults[name] for name in unset}}


def describe_protocol(grid: Grid) -> str:
    """Describes how the study departs from its preset's protocol. It reads the actual settings, so overrides count."""
    assert grid.preset is not None
    preset = PRESETS[grid.preset]
    entries = [(env, entry) for config in grid.configs.values() for env, entry in config["entries"].items()]
    chances = {{**gym.spec(env).kwargs, **entry.get("env_kwargs", {})}.get(_STICKY, 0) for env, entry in entries}
    ours = " or ".join(f"on, with probability {chance:g}" if chance else "off" for chance in sorted(chances))
    notes = [f"Sticky actions are {ours}. {preset.sticky}"]
    if grid.minutes is not None:
        notes.append(f"Runs last {grid.minutes:g} minutes, and the published ones {preset.steps:,} steps.")
    elif (steps := {int(entry["n_timesteps"]) for _, entry in entries}) != {preset.steps}:
        ours = " or ".join(f"{each:,}" for each in sorted(steps))
        notes.append(f"Runs last {ours} steps, and the published ones {preset.steps:,}.")
    if any("AtariSprites" in str(entry.get("env_wrapper")) for _, entry in entries):
        notes.append("Some configs see sprites, and can't be compared with published agents, which learn from pixels.")
    if grid.opening:
        notes.append("Scored games open with random actions, and the published ones with no-ops alone.")
    if missing := [env for env in preset.envs if env not in grid.envs]:
        notes.append(f"{len(missing)} of its {len(preset.envs)} environments are left out or replaced by --env.")
    for name, published in preset.defaults.items():
        if name != "n_timesteps" and getattr(grid, name) != published:
            notes.append(f"--{name.replace('_', '-')} is {getattr(grid, name)}, where the preset has {published}.")
    return "\n- ".join([f"{preset.title}. How this study's protocol compares:", *notes, *preset.others])
