"""``sb3-dtqn enjoy``: the zoo's own command, with our way of finding and loading a model."""

import argparse
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from huggingface_sb3 import EnvironmentName
from rl_zoo3 import ALGOS, get_saved_hyperparams
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_dtqn.compat.zoo import call_command, latest_run_number, model_steps
from sb3_dtqn.evaluation.play import EPSILON
from sb3_dtqn.zoo.configs import ALGORITHMS, apply_flags, register
from sb3_dtqn.zoo.runs import RunFolder, describe, with_usable_observations


def find_model(args: argparse.Namespace) -> tuple[RunFolder, Path]:
    """The run and the model that the flags of ``enjoy`` name. Fills in ``args.algo``."""
    register()
    latest = {algo: latest_run_number(Path(args.folder, algo), args.env) for algo in ALGORITHMS}
    trained = [args.algo] if args.algo else [algo for algo, number in latest.items() if number]
    if len(trained) > 1 and "ppo" in trained:  # a baseline, unless it is all there is
        trained.remove("ppo")
    if len(trained) > 1:
        raise ValueError(f"{args.folder} has runs of {' and '.join(trained)} on {args.env}: choose with --algo")
    if not trained:
        raise ValueError(f"There is no run of {args.env} in {args.folder}: check --env and --folder")
    args.algo = trained[0]
    number = args.exp_id or latest[args.algo]
    run = RunFolder(Path(args.folder, args.algo, f"{EnvironmentName(args.env)}_{number}" if number > 0 else ""))
    steps = model_steps(run.path)
    step = args.load_checkpoint
    if step is None and not args.load_best and (args.load_last_checkpoint or (steps and not run.final_model.exists())):
        if not steps:
            raise ValueError(f"{run.path} has no checkpoint: leave --load-last-checkpoint out")
        step = max(steps)
    return run, run.model_path(args.load_best, None if args.load_best else step)


def enjoy(args: argparse.Namespace) -> None:
    """Plays a trained agent, given the flags of the zoo's ``enjoy``."""
    run, model_path = find_model(args)
    run.import_packages()
    args.env, args.env_kwargs = EnvironmentName(args.env), {**run.env_kwargs, **(args.env_kwargs or {})}

    def load(*positional: Any, **keywords: Any) -> BaseAlgorithm:
        model = ALGOS[args.algo].load(*positional, **keywords)
        vars(model)["exploration_rate"] = EPSILON  # not wherever training had got to
        print(f"Network: {describe(model)}")
        return model

    def read_settings(*positional: Any, **keywords: Any) -> tuple[dict[str, Any], str | None]:
        settings, statistics = get_saved_hyperparams(*positional, **keywords)
        settings.pop("replay_buffer_class", None)  # the zoo would search it as text
        return with_usable_observations(apply_flags(settings, {})), statistics

    call_command(
        "enjoy",
        lambda _: args,
        ALGOS={args.algo: SimpleNamespace(load=load)},
        get_model_path=lambda *_: ("", str(model_path), str(run.path)),
        get_saved_hyperparams=read_settings,
    )
