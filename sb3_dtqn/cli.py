"""The ``sb3-dtqn`` command: argument parsing and nothing else.

Each command imports its own modules, and its flags are built only when it is named, so ``--help`` answers at once.
"""

import argparse
import errno
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

from sb3_dtqn import __version__

Parser = argparse.ArgumentParser

DEFAULT_ENV = "SpaceInvadersNoFrameskip-v4"
SAVE_FREQ = 25_000
EVAL_EPISODES = 10
COMPARE_DEFAULTS = dict(env=[DEFAULT_ENV], seeds=[1, 2, 3], eval_episodes=EVAL_EPISODES)
PAPER_GRID = dict(
    env=[f"{game}NoFrameskip-v4" for game in ("Centipede", "Asteroids", "SpaceInvaders")],
    conf_file=[f"paper/{network}" for network in ("dcqn", "vit", "projection", "conv")],
    seeds=[42],
    eval_episodes=5,
    epsilon=0.0,
)
_NOT_FOR_TUNE = (
    "tensorboard_log trained_agent truncate_last_trajectory trial_id eval_freq save_freq save_replay_buffer uuid "
    "optimize_hyperparameters no_optim_plots n_jobs track wandb_project_name wandb_entity wandb_group wandb_tags"
)


def _add_zoo_flags(parser: Parser, command: str, without: str = "") -> None:
    """Adds the flags of the zoo's command, except those in ``without``. A flag that is added again is replaced."""
    from sb3_dtqn.sb3.zoo import add_flags

    add_flags(parser, command, without.split())
    parser.add_argument("--env", default=DEFAULT_ENV, help="environment ID (default: %(default)s)")
    parser.add_argument(
        "-P", "--progress", action=argparse.BooleanOptionalAction, default=True, help="show a progress bar"
    )


def _add_training_flags(parser: Parser, **conf_file: Any) -> None:
    from sb3_dtqn.config.packaged import ALGORITHMS, packaged
    from sb3_dtqn.envs.make import VEC_ENVS

    add = parser.add_argument
    add("--algo", choices=ALGORITHMS, help="default: a packaged config's own, or dtqn")
    add(
        "-conf",
        "--conf-file",
        help=f"a config file, or one of: {', '.join(packaged())}. Overrides may follow: dtqn,gamma=0.9",
        **conf_file,
    )
    add("--vec-env", choices=VEC_ENVS, default="dummy", help="'ale' runs the emulators on ale-py's threads")


def _add_time_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--minutes", type=float, metavar="M", help="train for this long, in place of -n; schedules follow the time")
    add("--clock", choices=("wall", "cpu"), help="counts --minutes; cpu sums the run's threads (default: wall)")


def _add_scoring_flags(parser: Parser, with_defaults: bool) -> None:
    from sb3_dtqn.evaluation.play import EPSILON, MAX_STEPS

    episodes, epsilon = (EVAL_EPISODES, EPSILON) if with_defaults else (None, None)
    add = parser.add_argument
    add(
        "--eval-episodes", type=int, default=episodes, help=f"games for the agent and for random play ({EVAL_EPISODES})"
    )
    add("--held-episodes", type=int, default=3, help="games that choose the held action (3); 0 skips all baselines")
    add("--epsilon", type=float, default=epsilon, help=f"the agent's chance of a random action ({EPSILON})")
    add("--max-steps", type=int, default=MAX_STEPS, help="stop and flag a game that lasts this long (%(default)s)")
    add("--opening", action=argparse.BooleanOptionalAction, help="open Atari games with random actions; papers don't")
    add("--device", default="auto", help="PyTorch device (auto)")


def _add_model_flags(parser: Parser) -> None:
    parser.add_argument("folder", metavar="AGENT", help="a run's folder, a .safetensors file, or trained/GAME")
    parser.add_argument("--gym-packages", nargs="+", default=[], help="modules to import, and to trust in a file")
    parser.add_argument("--env", help="an id, or MODULE:CLASS, that an agent's file is to play in place of its own")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--load-best", action="store_true", help="use the best model, not the final one")
    which.add_argument("--load-checkpoint", type=int, metavar="STEP", help="use the checkpoint of this step")


def _train_flags(train: Parser) -> None:
    _add_zoo_flags(train, "train")
    _add_training_flags(train)
    _add_time_flags(train)
    add = train.add_argument
    add(
        "--vec-env",
        choices=("auto", "dummy", "subproc", "ale"),
        default="auto",
        help="'auto' steps in workers where that pays, 'dummy' in this process, 'subproc' in a process for each, "
        "and 'ale' on ale-py's threads",
    )
    add("--save-freq", type=int, default=SAVE_FREQ, help="steps between checkpoints (default: %(default)s; -1: none)")
    add("--log-interval", type=int, default=40, help="episodes or lives between logs (default: 40; -2: none)")
    add("--resume", metavar="RUN_FOLDER", help="carry a stopped run on; with -n or --minutes, to that larger total")


def _enjoy_flags(enjoy: Parser) -> None:
    from sb3_dtqn.config.packaged import ALGORITHMS

    _add_zoo_flags(enjoy, "enjoy")
    add = enjoy.add_argument
    add("agent", nargs="?", metavar="AGENT", help="a run's folder, a .safetensors file, or trained/GAME")
    add("--env", help=f"environment ID (default: the agent's own, or else {DEFAULT_ENV})")
    add("--algo", choices=ALGORITHMS, help="default: the one that the folder has runs of")
    add("-f", "--folder", default="logs", help="log folder (default: %(default)s)")
    add("--video", metavar="FILE", help="record to this .mp4 or .gif file, with no window")
    add("--attention", action="store_true", help="lay the transformer's attention over the video")


def _eval_flags(score: Parser) -> None:
    from rl_zoo3.utils import StoreDict

    _add_model_flags(score)
    _add_scoring_flags(score, with_defaults=True)
    score.add_argument("--control", action="store_true", help="play on unrelated screens even with --held-episodes 0")
    score.add_argument("--env-kwargs", nargs="+", action=StoreDict, help="change the environment, as in mode:1")
    score.add_argument("--seed", type=int, default=0, help="seeds the games (0)")
    score.add_argument("--num-threads", type=int, default=1, help="PyTorch threads (1)")
    score.add_argument("--json", metavar="FILE", help="also write every game's score to this file")


def _export_flags(export: Parser) -> None:
    _add_model_flags(export)
    export.add_argument("-o", "--out", metavar="FILE", help="a .onnx or .safetensors file (ONNX, beside the model)")


def _tune_flags(tune: Parser) -> None:
    _add_zoo_flags(tune, "train", without=_NOT_FOR_TUNE)
    _add_training_flags(tune)
    add = tune.add_argument
    add("--n-trials", type=int, help="trials for this worker to run (default: 50, or up to --max-total-trials)")
    add("--n-evaluations", type=int, default=4, help="evaluations of a trial, each a chance to prune it (default: 4)")
    add("--storage", help="a .log file or a database URL (default: LOG_FOLDER/ALGO/STUDY_NAME.log)")
    add("--study-name", help="workers with the same name and storage share a study (default: ENV-CONFIG)")
    add("--max-parameters", type=int, help="the largest Q-network to try (default: twice the config's own)")
    # If every worker used every core, they would together be slower than a single worker.
    add("--num-threads", type=int, default=1, help="PyTorch threads of this worker (default: 1; -1: every core)")


def _compare_flags(compare: Parser) -> None:
    from rl_zoo3.utils import StoreDict

    from sb3_dtqn.study.presets import PRESETS

    _add_training_flags(compare, nargs="+")
    _add_time_flags(compare)
    _add_scoring_flags(compare, with_defaults=False)
    add = compare.add_argument
    add("--env", nargs="+", help=f"environment IDs ({DEFAULT_ENV})")
    add("--seeds", type=int, nargs="+", help="(1 2 3)")
    protocol = compare.add_mutually_exclusive_group().add_argument
    protocol("--preset", choices=PRESETS, help="default to a benchmark's games and evaluation")
    protocol("--paper", action="store_true", help="default to the paper's networks, games, seed and evaluation")
    add("--out", default="study", help="the study's folder (study). A command with as much or more carries on in it")
    add("--dry-run", action="store_true", help="list the runs with measured time and disk estimates, and stop")
    add("-n", "--n-timesteps", type=int, default=-1, help="steps for each run (the config's)")
    add("-params", "--hyperparams", nargs="+", action=StoreDict, help="override every config, as in gamma:0.9")
    add("--env-kwargs", nargs="+", action=StoreDict, help="arguments for the environments")
    add("--gym-packages", nargs="+", default=[], help="modules to import for their environments")
    add("--eval-freq", type=int, default=-1, help="steps between evaluations during training (-1: none)")
    add("--save-freq", type=int, default=SAVE_FREQ, help="steps between checkpoints (%(default)s)")
    add("--n-jobs", type=int, help="local runs at once (one for each GPU, or else each core)")
    add("--num-threads", type=int, help="cores for each run (an equal share; 1 with --minutes or on Ray)")
    add("--ray-address", help="run on this Ray cluster, such as auto or HOST:6379")


def _report_flags(report: Parser) -> None:
    report.add_argument("folder", metavar="FOLDER", help="a study's folder, or any folder with runs of the zoo in it")
    report.add_argument("--out", metavar="FOLDER", help="where the report goes (default: that folder)")
    report.add_argument("--single-seeds", action="store_true", help="also draw each run's own learning curve")


COMMANDS = {
    "train": ("train an agent, with the flags of rl_zoo3.train", _train_flags),
    "enjoy": ("watch an agent, with the flags of rl_zoo3.enjoy", _enjoy_flags),
    "eval": ("score a run beside players that never look at the screen", _eval_flags),
    "export": ("write a run's Q-network as ONNX, or its agent as .safetensors", _export_flags),
    "tune": ("search for settings with Optuna", _tune_flags),
    "compare": ("run configs x games x seeds, and report on them", _compare_flags),
    "report": ("write an HTML report, with PDF figures and CSV and LaTeX tables", _report_flags),
}


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser(prog="sb3-dtqn", description="Transformer Q-networks for Stable-Baselines3.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (summary, add_flags) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, conflict_handler="resolve")
        if name in argv[:1]:
            add_flags(command)
    try:
        args = parser.parse_args(argv)
    except (NameError, SyntaxError) as error:  # the zoo evaluates each value of a name:value list
        raise ValueError(
            "A setting is name:value, as in gamma:0.9. Values are Python, "
            f"so text needs inner quotes, as in policy:\"'CnnPolicy'\" ({error})"
        ) from error
    from sb3_dtqn.agents.layout import find_agent, is_agent_file
    from sb3_dtqn.config.lookup import split_module
    from sb3_dtqn.config.packaged import register
    from sb3_dtqn.config.spec import check_device

    register()
    if given := getattr(args, "env", None):
        named = [split_module(env) for env in (given if isinstance(given, list) else [given])]
        args.env = [name for name, _ in named] if isinstance(given, list) else named[0][0]
        args.gym_packages = list(dict.fromkeys([*args.gym_packages, *(each for _, found in named for each in found)]))
    for name in {"agent", "folder", "trained_agent"} & vars(args).keys() if args.command != "report" else ():
        setattr(args, name, find_agent(getattr(args, name)))
    if args.command == "enjoy" and not (args.agent or is_agent_file(args.folder)):
        args.env = args.env or DEFAULT_ENV
    check_device(getattr(args, "device", "auto"))
    return args


def _resume_flags(argv: list[str]) -> dict[str, Any]:
    parser = Parser(prog="sb3-dtqn train", argument_default=argparse.SUPPRESS)
    parser.add_argument("--resume", dest="path")
    parser.add_argument("-n", "--n-timesteps", type=int)
    _add_time_flags(parser)
    parser.add_argument("--device")
    parser.add_argument("--num-threads", type=int)
    parser.add_argument("--verbose", type=int)
    parser.add_argument("-P", "--progress", action=argparse.BooleanOptionalAction)
    flags, others = parser.parse_known_args(argv)
    if others:
        raise ValueError(f"--resume keeps the run's own settings, so it can't take: {' '.join(others)}")
    return vars(flags)


def _eval(args: argparse.Namespace) -> None:
    import torch as th

    from sb3_dtqn.runs.folder import open_trained
    from sb3_dtqn.runs.scores import score_run

    if args.num_threads > 0:
        th.set_num_threads(args.num_threads)
    folder = open_trained(args.folder, args.gym_packages, args.env)
    score_run(
        folder,
        folder.model_path(args.load_best, args.load_checkpoint),
        n_games=args.eval_episodes,
        held_games=args.held_episodes,
        epsilon=args.epsilon,
        max_steps=args.max_steps,
        seed=args.seed,
        device=args.device,
        json_path=args.json,
        control=args.control,
        env_changes=args.env_kwargs,
        opening=args.opening is not False,
    )


def _dispatch(argv: list[str]) -> None:
    args = _parse(argv)
    flags = vars(args)
    match flags.pop("command"):
        case "train" if flags.pop("resume") is None:
            from sb3_dtqn.runs.launch import train

            train(**flags)
        case "train":
            from sb3_dtqn.runs.run import resume

            resume(**_resume_flags(argv[1:]))
        case "enjoy" if args.video:
            from sb3_dtqn.viewing.video import record

            record(args)
        case "enjoy":
            from sb3_dtqn.viewing.enjoy import enjoy

            if args.attention:
                raise ValueError("--attention is drawn on a recording: add --video out.mp4")
            enjoy(args)
        case "eval":
            _eval(args)
        case "export":
            from sb3_dtqn.agents.layout import is_agent_file
            from sb3_dtqn.runs.folder import open_trained
            from sb3_dtqn.viewing.export import export_agent, export_run

            folder = open_trained(args.folder, args.gym_packages, args.env)
            model_path = folder.model_path(args.load_best, args.load_checkpoint)
            if is_agent_file(args.out or ""):
                export_agent(folder, model_path, args.out, args.gym_packages)
            else:
                export_run(folder, model_path, args.out)
        case "tune":
            from sb3_dtqn.study.tune import Tuner

            Tuner(flags).run()
        case "compare":
            from sb3_dtqn.evaluation.play import EPSILON
            from sb3_dtqn.study.compare import compare
            from sb3_dtqn.study.presets import with_preset

            flags = with_preset(flags) if args.preset else flags
            defaults = PAPER_GRID if args.paper else {**COMPARE_DEFAULTS, "epsilon": EPSILON}
            compare({**flags, **{name: value for name, value in defaults.items() if flags[name] is None}})
        case "report":
            from sb3_dtqn.report.write import write_report

            write_report(Path(args.folder), Path(args.out or args.folder), args.single_seeds)


def main(argv: list[str] | None = None) -> int:
    if argv is None:  # we run as a command, whose user doesn't need file names and line numbers in warnings
        warnings.formatwarning = lambda message, *_, **__: f"sb3-dtqn: warning: {message}\n"
        # Gymnasium warns when an environment reuses an object, which is harmless because our Guard copies it.
        warnings.filterwarnings("ignore", ".*share an object")
    try:
        _dispatch(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        from gymnasium.error import Error

        # The zoo and SB3 check their input with assert.
        by_user = isinstance(error, ValueError | OSError | AssertionError | ModuleNotFoundError | Error)
        no_memory = isinstance(error, MemoryError) or re.search("can't allocate memory|out of memory", str(error))
        if os.environ.get("SB3_DTQN_TRACEBACK") or not ((by_user and str(error)) or no_memory):
            raise
        full = getattr(error, "errno", None) == errno.ENOSPC
        advice = ". Free some space where the logs are and in the temporary folder, and run the command again" * full
        advice += ". Memory ran out: lower batch_size, buffer_size, n_envs or the network's size" * bool(no_memory)
        print(f"sb3-dtqn: error: {error}{advice}", file=sys.stderr)
        return 1
    return 0
