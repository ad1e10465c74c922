"""``sb3-dtqn eval``: an agent's scores beside those of players that never look at the screen."""

import json
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

import gymnasium as gym
from rich.console import Console
from rich.table import Table
from rich.text import Text
from stable_baselines3.common.vec_env import VecEnv

from sb3_dtqn.agents.describe import describe
from sb3_dtqn.agents.file import AgentFile
from sb3_dtqn.checks import check_count
from sb3_dtqn.config.values import to_json
from sb3_dtqn.evaluation.baselines import play_baselines
from sb3_dtqn.evaluation.batch import GameBatch, batch_size
from sb3_dtqn.evaluation.control import CONTROL, drops_clearly, filmed, has_screen, play_control
from sb3_dtqn.evaluation.play import Games, action_names, as_scored, play, uses_masks
from sb3_dtqn.evaluation.starts import RandomOpening, is_atari, with_opening
from sb3_dtqn.evaluation.statistics import number
from sb3_dtqn.files import atomic_write
from sb3_dtqn.runs.folder import RunFolder
from sb3_dtqn.sb3.models import wrap_as_in_training
from sb3_dtqn.spaces import reads_alike

FORMAT = 1


def score_run(
    folder: RunFolder | AgentFile,
    model_path: Path,
    *,
    n_games: int,
    held_games: int,
    epsilon: float,
    max_steps: int,
    seed: int,
    device: str,
    json_path: str | None,
    control: bool = False,
    opening: bool = True,
    env_changes: dict[str, Any] | None = None,
) -> None:
    """Plays the agent and its baselines, prints their table, and may write every score to a file.

    :param control: also score an agent that sees a screen while showing it unrelated screens, even if ``held_games`` is
        0
    :param env_changes: arguments of the environment that replace those of training
    """
    check_count("the number of games", n_games)
    check_count("--held-episodes", held_games, minimum=0)
    model, env = folder.load_model(model_path, device), _changed_env(folder, env_changes or {})
    if env_changes and not reads_alike(wrap_as_in_training(model, env).observation_space, model.observation_space):
        raise ValueError(
            f"With --env-kwargs the observations are {env.observation_space}, a shape that the agent can't read"
        )
    if env_changes and env.action_space != model.action_space:
        model = folder.load_model(model_path, device, env)
    print(f"Model: {model_path}, after {model.num_timesteps:,} steps\nNetwork: {describe(model)}", flush=True)
    batch = env
    if is_atari(env):  # other environments may be costly to make, or allow only one instance
        with redirect_stdout(None):  # the zoo would print a description of each environment
            others = [_changed_env(folder, env_changes or {}) for _ in range(batch_size(n_games) - 1)]
        batch = GameBatch([env, *others])
    if opening:
        env, batch = with_opening(env), with_opening(batch)
    names = action_names(env)
    player, film = filmed(batch, as_scored(model, batch))
    agent = play(batch, player, n_games, epsilon, max_steps, seed)
    players = {"agent": agent}
    if held_games:
        with Console(stderr=True).status("Finding and scoring the best blind players"):
            players.update(play_baselines(env, n_games, held_games, max_steps, seed, uses_masks(model)))
    if (held_games or control) and has_screen(env.observation_space):
        with Console(stderr=True).status("Playing with unrelated screens"):
            players[CONTROL] = play_control(batch, as_scored(model, batch), film, n_games, epsilon, max_steps, seed)
    batch.close()

    changes = ", ".join(f"{name}={value!r}" for name, value in (env_changes or {}).items())
    played = f"{folder.args['env']}, changed from training by {changes}" if changes else folder.args["env"]
    counted = "games" if is_atari(env) else "episodes"
    print(f"{played}: raw scores of whole {counted}, with the agent at epsilon {epsilon:g}")
    Console().print(_table(players, counted))
    print(f"The agent's most-used action is {names[agent.top_action]}, on {agent.top_action_share:.0%} of steps.")
    if agent.collapsed:
        print("Warning: the policy has collapsed onto that action. It may be no better than holding it.")
    if CONTROL in players:
        print(_verdict(agent, players[CONTROL]))
    if json_path is not None:
        record = dict(
            format=FORMAT, env=folder.args["env"], steps=model.num_timesteps, epsilon=epsilon, max_steps=max_steps
        )
        record.update(opening=isinstance(env, RandomOpening), seed=seed, actions=names)
        record.update(env_changes=to_json(env_changes or {}, repr))
        # A report may be written where the environment isn't registered.
        record.update(registered_limit=gym.spec(folder.args["env"]).max_episode_steps)
        record.update(players={name: asdict(games) for name, games in players.items()})
        with atomic_write(json_path) as file:
            file.write(json.dumps(record).encode() + b"\n")


def _changed_env(folder: RunFolder | AgentFile, changes: dict[str, Any]) -> VecEnv:
    try:
        return folder.make_env(**changes)
    except (TypeError, RuntimeError) as error:
        if not changes:
            raise
        raise ValueError(f"{folder.args['env']} can't be made with --env-kwargs {changes}: {error}") from error


def _verdict(agent: Games, control: Games) -> str:
    lead, change = (
        "On screens that don't follow its play, the score",
        f"from {number(agent.mean)} to {number(control.mean)}",
    )
    if min(len(agent.scores), len(control.scores)) < 2:
        return f"{lead} goes {change}. One game can't show whether that is chance."
    if drops_clearly(agent.scores, control.scores):
        return f"{lead} drops clearly, {change}: the agent uses what it sees."
    return f"{lead} doesn't drop clearly ({change}): the agent may have learned a rhythm and not the game."


def _table(players: dict[str, Games], counted: str) -> Table:
    held = [name for name in players if name.startswith("hold ")]
    table = Table(
        "Player",
        caption=f"Below the line: actions that lost to the best held, in other {counted}." if held[1:] else None,
    )
    for heading in (counted.title(), "Lowest", "Highest", "Mean", "Capped"):
        table.add_column(heading, justify="right")
    scored = sorted((name for name in players if name not in held[1:]), key=lambda name: not name.startswith("agent"))
    for name in [*scored, *held[1:]]:
        games = players[name]
        scores = map(number, (min(games.scores), max(games.scores), games.mean))
        label = Text(f"{name} (best held)" if name in held[:1] else name)
        table.add_row(label, str(len(games.scores)), *scores, str(sum(games.capped)), end_section=name == scored[-1])
    return table
