"""Running the zoo's own ``train`` and ``enjoy``, with DTQN registered and our defaults.

The zoo builds its parsers inside those functions and has no plugin hook, so they are patched while they run.
"""

import argparse
import importlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from huggingface_sb3 import EnvironmentName
from rl_zoo3 import ALGOS, get_latest_run_id
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_dtqn.checks import check_format
from sb3_dtqn.learning.dtqn import DTQN
from sb3_dtqn.zoo.configs import DEFAULTS, algo_for, find_config
from sb3_dtqn.zoo.manager import ResumedRun, Run
from sb3_dtqn.zoo.runs import RunFolder, describe

FORMAT = 1  # of what we add to a run folder
ALGORITHMS = ("dtqn", "dqn", "qrdqn")


def register() -> None:
    ALGOS["dtqn"] = DTQN
    HYPERPARAMS_SAMPLER["dtqn"], HYPERPARAMS_CONVERTER["dtqn"] = (
        HYPERPARAMS_SAMPLER["dqn"],
        HYPERPARAMS_CONVERTER["dqn"],
    )


class _ParserBuilt(Exception):
    pass


def _call_zoo(command: str, parse: Callable[[argparse.ArgumentParser], argparse.Namespace]) -> None:
    class Parser(argparse.ArgumentParser):
        def parse_args(self) -> argparse.Namespace:  # type: ignore[override]
            return parse(self)

    register()
    module = importlib.import_module(f"rl_zoo3.{command}")
    with patch.object(module, "argparse", SimpleNamespace(ArgumentParser=Parser)):
        getattr(module, command)()


def zoo_parser(command: str) -> argparse.ArgumentParser:
    """The parser of the zoo's ``train`` or ``enjoy``, with whatever flags the installed version has."""

    def capture(parser: argparse.ArgumentParser) -> argparse.Namespace:
        raise _ParserBuilt(parser)

    try:
        _call_zoo(command, capture)
    except _ParserBuilt as built:
        return built.args[0]
    raise RuntimeError(f"rl_zoo3.{command} parsed no arguments: this version of the zoo isn't supported")


def train(args: argparse.Namespace) -> None:
    """Starts a run, given the flags of the zoo's ``train``."""
    if args.conf_file is None:
        args.algo = args.algo or "dtqn"
        if args.algo not in DEFAULTS:
            raise ValueError(f"No config is packaged for --algo {args.algo}: give one with --conf-file")
    config = find_config(args.conf_file or DEFAULTS[args.algo])
    args.algo, args.conf_file, args.sb3_dtqn_format = args.algo or algo_for(config), str(config), FORMAT
    for name in ("tensorboard_log", "trained_agent"):  # a resume may start from another directory
        vars(args)[name] = vars(args)[name] and str(Path(vars(args)[name]).resolve())
    with patch("rl_zoo3.train.ExperimentManager", Run):
        _call_zoo("train", lambda _: args)


def resume(path: str, **overrides: Any) -> None:
    """Carries a run on to its original budget. ``overrides`` are flags that concern the machine, such as ``device``."""
    folder = RunFolder(path)
    check_format(f"The run in {path}", folder.args.get("sb3_dtqn_format", 0), FORMAT)
    if "sb3_dtqn_format" not in folder.args or folder.args["save_freq"] <= 0:
        raise ValueError(
            f"{path} wasn't trained with our checkpoints. To train on from its weights alone, use -i MODEL.zip"
        )
    if folder.final_model.exists():
        print(f"The run in {path} has finished already")
        return
    args = {**folder.args, **overrides}
    with patch("rl_zoo3.train.ExperimentManager", partial(ResumedRun, folder)):
        _call_zoo("train", lambda parser: argparse.Namespace(**{**vars(parser.parse_known_args([])[0]), **args}))


def enjoy(args: argparse.Namespace) -> None:
    """Plays a trained agent, given the flags of the zoo's ``enjoy``."""
    args.env = EnvironmentName(args.env)
    if args.algo is None:
        trained = [algo for algo in ALGORITHMS if get_latest_run_id(str(Path(args.folder, algo)), args.env)]
        if not trained:
            raise ValueError(f"There is no run of {args.env.gym_id} in {args.folder}: check --env and --folder")
        if len(trained) > 1:
            raise ValueError(
                f"{args.folder} has runs of {' and '.join(trained)} on {args.env.gym_id}: choose with --algo"
            )
        args.algo = trained[0]

    def load(*positional: Any, **keywords: Any) -> BaseAlgorithm:
        model = ALGOS[args.algo].load(*positional, **keywords)
        print(f"Network: {describe(model)}")
        return model

    with patch("rl_zoo3.enjoy.ALGOS", {args.algo: SimpleNamespace(load=load)}):
        _call_zoo("enjoy", lambda _: args)
