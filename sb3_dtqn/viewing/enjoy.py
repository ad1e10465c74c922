"""``sb3-dtqn enjoy``: the zoo's own command, with our way of finding and loading a model."""

import argparse
import os
from inspect import signature
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator
from huggingface_sb3 import EnvironmentName
from rl_zoo3 import ALGOS, create_test_env, get_saved_hyperparams
from stable_baselines3.common.vec_env import VecEnv

from sb3_dtqn.agents.describe import describe
from sb3_dtqn.agents.file import AgentFile
from sb3_dtqn.agents.layout import is_agent_file
from sb3_dtqn.config.entry import as_meant
from sb3_dtqn.config.packaged import ALGORITHMS, register
from sb3_dtqn.evaluation.play import EPSILON
from sb3_dtqn.runs.folder import RunFolder, open_trained, wrappers_of
from sb3_dtqn.sb3.zoo import call_command, latest_run_number


def find_model(args: argparse.Namespace) -> tuple[RunFolder | AgentFile, Path]:
    """Returns the run or agent's file that ``enjoy``'s flags name, and the path of its model.

    It also fills in ``args.algo`` and ``args.env``.
    """
    register()
    path = getattr(args, "agent", None) or (args.folder if is_agent_file(args.folder) else None)
    run = _latest_run(args) if path is None else _named_run(path, args)
    steps = run.model_steps if isinstance(run, RunFolder) else []
    step = args.load_checkpoint
    unfinished = isinstance(run, RunFolder) and steps and not run.final_model.exists()
    if step is None and not args.load_best and (args.load_last_checkpoint or unfinished):
        if not steps:
            raise ValueError(f"{run.path} has no checkpoint: leave --load-last-checkpoint out")
        step = max(steps)
    return run, run.model_path(args.load_best, None if args.load_best else step)


def _named_run(path: str, args: argparse.Namespace) -> RunFolder | AgentFile:
    run = open_trained(path, args.gym_packages, args.env)
    if args.algo not in (None, run.args["algo"]):
        raise ValueError(f"{path} was trained with --algo {run.args['algo']}: leave out --algo")
    args.env, args.algo = run.args["env"], run.args["algo"]
    return run


def _latest_run(args: argparse.Namespace) -> RunFolder:
    latest = {algo: latest_run_number(Path(args.folder, algo), args.env) for algo in ALGORITHMS}
    trained = [args.algo] if args.algo else [algo for algo, number in latest.items() if number]
    if len(trained) > 1 and "ppo" in trained:  # PPO is only a baseline, so prefer the other algorithms
        trained.remove("ppo")
    if len(trained) > 1:
        raise ValueError(f"{args.folder} has runs of {' and '.join(trained)} on {args.env}: choose with --algo")
    if not trained:
        raise ValueError(f"There is no run of {args.env} in {args.folder}: check --env and --folder")
    args.algo = trained[0]
    number = args.exp_id or latest[args.algo]
    return RunFolder(Path(args.folder, args.algo, f"{EnvironmentName(args.env)}_{number}" if number > 0 else ""))


def _can_draw(env_id: str) -> bool:
    maker: Any = gym.spec(env_id).entry_point
    parameters = signature(load_env_creator(maker) if isinstance(maker, str) else maker).parameters.values()
    return any(each.name == "render_mode" or each.kind is each.VAR_KEYWORD for each in parameters)


def enjoy(args: argparse.Namespace) -> None:
    """Plays a trained agent, given the flags of the zoo's ``enjoy``."""
    run, model_path = find_model(args)
    changes = args.env_kwargs
    args.env, args.env_kwargs = EnvironmentName(args.env), {**run.env_kwargs, **(args.env_kwargs or {})}
    if isinstance(run, RunFolder):
        run.import_packages()

    def read_settings(*positional: Any, **keywords: Any) -> tuple[dict[str, Any], str | None]:
        settings, statistics = get_saved_hyperparams(*positional, **keywords)
        settings.pop("replay_buffer_class", None)  # the zoo expects a string here, and ours may be a class
        return {**as_meant(settings), "env_wrapper": wrappers_of(run)}, statistics

    def make_env(env_id: str, **options: Any) -> VecEnv:
        if isinstance(run, RunFolder):
            return create_test_env(env_id, **options)
        window = {} if args.no_render else {"render_mode": "human"}
        env = run.make_envs(args.n_envs, options["log_dir"], {**window, **args.env_kwargs})
        env.seed(args.seed)
        return env

    if not args.no_render and not _can_draw(args.env.gym_id):
        print(f"{args.env.gym_id} can't draw itself, since it takes no render_mode, so it plays with no window")
        args.no_render = True

    def load(*positional: Any, **keywords: Any) -> Any:
        if isinstance(run, RunFolder):
            model: Any = ALGOS[args.algo].load(*positional, **keywords)
        else:
            model = run.make_model(args.device, args.seed, buffer_size=1)
        if changes and (env := run.make_env(**changes)).action_space != model.action_space:
            model = run.load_model(model_path, args.device, env)
        vars(model)["exploration_rate"] = EPSILON  # not the epsilon that training had reached
        print(f"Network: {describe(model)}")
        return model

    # The zoo unpickles any settings that it finds in this folder, so an agent's file must not be given a real one.
    folder = str(run.path) if isinstance(run, RunFolder) else os.devnull
    call_command(
        "enjoy",
        lambda _: args,
        ALGOS={args.algo: SimpleNamespace(load=load)},
        create_test_env=make_env,
        get_model_path=lambda *_: ("", str(model_path), folder),
        get_saved_hyperparams=read_settings,
    )
