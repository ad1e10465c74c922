"""Running the zoo's own ``train`` and ``enjoy``, with DTQN registered and our defaults.

The zoo builds its parsers inside those functions and has no plugin hook, so they are patched while they run.
"""

import argparse
import importlib
import io
import tempfile
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from huggingface_sb3 import EnvironmentName
from rl_zoo3 import ALGOS, get_latest_run_id
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from rl_zoo3.utils import get_model_path
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from sb3_dtqn.checks import check_format
from sb3_dtqn.evaluation.play import EPSILON
from sb3_dtqn.learning.dtqn import DTQN
from sb3_dtqn.zoo.configs import choose_config
from sb3_dtqn.zoo.manager import ResumedRun, Run
from sb3_dtqn.zoo.runs import RunFolder, describe

FORMAT = 1  # of what we add to a run folder
ALGORITHMS = ("dtqn", "dqn", "qrdqn")


def register() -> None:
    ALGOS["dtqn"] = DTQN
    HYPERPARAMS_SAMPLER["dtqn"] = HYPERPARAMS_SAMPLER["dqn"]
    HYPERPARAMS_CONVERTER["dtqn"] = HYPERPARAMS_CONVERTER["dqn"]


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


def _run(manager: Callable[..., Run], flags: dict[str, Any]) -> None:
    """The zoo's ``train`` with that manager. Flags that aren't given have the zoo's defaults."""
    with patch("rl_zoo3.train.ExperimentManager", manager):
        _call_zoo("train", lambda parser: argparse.Namespace(**{**vars(parser.parse_known_args([])[0]), **flags}))


def _for_new_run(flags: dict[str, Any]) -> dict[str, Any]:
    algo, config = choose_config(flags.get("algo"), flags.get("conf_file"))
    flags = {**flags, "algo": algo, "conf_file": str(config), "sb3_dtqn_format": FORMAT}
    for name in ("tensorboard_log", "trained_agent"):  # a resume may start from another directory
        if flags.get(name):
            flags[name] = str(Path(flags[name]).resolve())
    return flags


def train(callbacks: Sequence[BaseCallback] = (), **flags: Any) -> None:
    """Runs one configuration in one folder, given the flags of the zoo's ``train`` under their argparse names."""
    _run(partial(Run, callbacks=callbacks), _for_new_run(flags))


def build(**flags: Any) -> Any:
    """The untrained model that ``train`` would make of these flags. It prints nothing and leaves no folder."""
    models = []

    class Untrained(Run):
        def learn(self, model: BaseAlgorithm) -> None:
            models.append(model)

        def save_trained_model(self, model: BaseAlgorithm) -> None:
            self.lock.release()

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, redirect_stdout(io.StringIO()):
        _run(Untrained, _for_new_run({**flags, "log_folder": scratch, "eval_freq": -1, "save_freq": -1, "verbose": 0}))
    return models[0]


def resume(path: str | Path, callbacks: Sequence[BaseCallback] = (), **overrides: Any) -> None:
    """Carries a run on to its original budget. ``overrides`` are flags that concern the machine, such as ``device``."""
    folder = RunFolder(path)
    check_format(f"The run in {path}", folder.args.get("sb3_dtqn_format", 0), FORMAT)
    if "sb3_dtqn_format" not in folder.args or folder.args["save_freq"] <= 0:
        raise ValueError(
            f"{path} wasn't trained with our checkpoints. To train on from its weights alone, use -i MODEL.zip "
            "with the run's --algo and --conf-file"
        )
    if folder.final_model.exists():
        print(f"The run in {path} has finished already")
        return
    if folder.checkpoints.steps():
        overrides["trained_agent"] = ""  # the model that the run began from may be gone by now
    _run(partial(ResumedRun, folder, callbacks=callbacks), {**folder.args, **overrides})


def find_model(args: argparse.Namespace) -> tuple[RunFolder, Path]:
    """The run and the model that the flags of ``enjoy`` name. Fills in ``args.algo``."""
    register()
    env = EnvironmentName(args.env)
    if args.algo is None:
        trained = [algo for algo in ALGORITHMS if get_latest_run_id(str(Path(args.folder, algo)), env)]
        if not trained:
            raise ValueError(f"There is no run of {args.env} in {args.folder}: check --env and --folder")
        if len(trained) > 1:
            raise ValueError(f"{args.folder} has runs of {' and '.join(trained)} on {args.env}: choose with --algo")
        args.algo = trained[0]
    number = args.exp_id or get_latest_run_id(str(Path(args.folder, args.algo)), env)
    run = Path(args.folder, args.algo, f"{env}_{number}")
    if not (run / f"{env}.zip").exists() and any(run.glob("rl_model_*_steps.zip")):
        args.load_last_checkpoint = True  # unless another model is asked for
    which = args.load_best, args.load_checkpoint, args.load_last_checkpoint
    with redirect_stdout(io.StringIO()):
        _, model, found = get_model_path(args.exp_id, args.folder, args.algo, env, *which)
    return RunFolder(found), Path(model)


def enjoy(args: argparse.Namespace) -> None:
    """Plays a trained agent, given the flags of the zoo's ``enjoy``."""
    run, _ = find_model(args)
    run.import_packages()
    args.env, args.env_kwargs = EnvironmentName(args.env), {**run.env_kwargs, **(args.env_kwargs or {})}

    def load(*positional: Any, **keywords: Any) -> BaseAlgorithm:
        model = ALGOS[args.algo].load(*positional, **keywords)
        vars(model)["exploration_rate"] = EPSILON  # not wherever training had got to
        print(f"Network: {describe(model)}")
        return model

    with patch("rl_zoo3.enjoy.ALGOS", {args.algo: SimpleNamespace(load=load)}):
        _call_zoo("enjoy", lambda _: args)
