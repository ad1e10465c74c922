"""The ``sb3-dtqn`` command: argument parsing and nothing else."""

import argparse
import os
import sys

import torch as th

from sb3_dtqn import __version__
from sb3_dtqn.envs.make import VEC_ENVS
from sb3_dtqn.evaluation.play import EPSILON, MAX_STEPS
from sb3_dtqn.zoo import launch
from sb3_dtqn.zoo.configs import short_names
from sb3_dtqn.zoo.runs import RunFolder
from sb3_dtqn.zoo.scores import score_run

DEFAULT_ENV = "SpaceInvadersNoFrameskip-v4"


def _add_zoo_command(commands: argparse._SubParsersAction, name: str, summary: str) -> argparse.ArgumentParser:
    """A command with all the flags of the zoo's. Adding one of them again replaces it."""
    parser = commands.add_parser(
        name, help=summary, description=summary, parents=[launch.zoo_parser(name)], conflict_handler="resolve"
    )
    parser.add_argument("--env", default=DEFAULT_ENV, help="environment ID (default: %(default)s)")
    parser.add_argument(
        "-P", "--progress", action=argparse.BooleanOptionalAction, default=True, help="show a progress bar"
    )
    return parser


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sb3-dtqn", description="Transformer Q-networks for Stable-Baselines3.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    train = _add_zoo_command(commands, "train", "train an agent, with the flags of rl_zoo3.train")
    train.add_argument("--algo", choices=launch.ALGORITHMS, help="default: the packaged config's own, or dtqn")
    train.add_argument("-conf", "--conf-file", help=f"a config file, or one of: {', '.join(short_names())}")
    train.add_argument(
        "--vec-env", choices=VEC_ENVS, default="dummy", help="'ale' runs the emulators on ale-py's threads"
    )
    train.add_argument(
        "--save-freq", type=int, default=25_000, help="steps between checkpoints (default: 25000; -1: none)"
    )
    train.add_argument(
        "--log-interval", type=int, default=40, help="episodes or lives between logs (default: 40; -2: none)"
    )
    train.add_argument("--resume", metavar="RUN_FOLDER", help="carry a stopped run on to its original budget")

    enjoy = _add_zoo_command(commands, "enjoy", "watch a trained agent, with the flags of rl_zoo3.enjoy")
    enjoy.add_argument("--algo", choices=launch.ALGORITHMS, help="default: the one that the folder has runs of")
    enjoy.add_argument("-f", "--folder", default="logs", help="log folder (default: %(default)s)")

    summary = "score a run beside random play and each held action"
    score = commands.add_parser(
        "eval", help=summary, description=summary, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    score.add_argument("folder", metavar="RUN_FOLDER", help="such as logs/dtqn/BreakoutNoFrameskip-v4_1")
    score.add_argument("--eval-episodes", type=int, default=10, help="games for the agent, and for random play")
    score.add_argument("--held-episodes", type=int, default=3, help="games for each held action; 0 skips all baselines")
    score.add_argument("--epsilon", type=float, default=EPSILON, help="the agent's chance of a random action")
    score.add_argument("--max-steps", type=int, default=MAX_STEPS, help="stop and flag a game that lasts this long")
    which = score.add_mutually_exclusive_group()
    which.add_argument("--load-best", action="store_true", help="score the best model, not the final one")
    which.add_argument("--load-checkpoint", type=int, metavar="STEP", help="score the checkpoint of this step")
    score.add_argument("--seed", type=int, default=0, help="seeds the games")
    score.add_argument("--device", default="auto", help="PyTorch device")
    score.add_argument("--num-threads", type=int, default=1, help="PyTorch threads")
    score.add_argument("--json", metavar="FILE", help="also write every game's score to this file")
    return parser


def _resume_flags(argv: list[str]) -> dict[str, object]:
    parser = argparse.ArgumentParser(prog="sb3-dtqn train", argument_default=argparse.SUPPRESS)
    parser.add_argument("--resume", dest="path")
    parser.add_argument("--device")
    parser.add_argument("--num-threads", type=int)
    parser.add_argument("--verbose", type=int)
    parser.add_argument("-P", "--progress", action=argparse.BooleanOptionalAction)
    flags, others = parser.parse_known_args(argv)
    if others:
        raise ValueError(f"--resume keeps the run's own settings, so it can't take: {' '.join(others)}")
    return vars(flags)


def _dispatch(argv: list[str]) -> None:
    try:
        args = _make_parser().parse_args(argv)
    except (NameError, SyntaxError) as error:  # the zoo evaluates each value of a name:value list
        raise ValueError(
            f"Values are Python, so text needs inner quotes, as in policy:\"'CnnPolicy'\" ({error})"
        ) from error
    command = vars(args).pop("command")
    if command == "enjoy":
        launch.enjoy(args)
    elif command == "eval":
        if args.num_threads > 0:
            th.set_num_threads(args.num_threads)
        folder = RunFolder(args.folder)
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
        )
    elif vars(args).pop("resume") is not None:
        launch.resume(**_resume_flags(argv[1:]))  # type: ignore[arg-type]
    else:
        launch.train(args)


def main(argv: list[str] | None = None) -> int:
    try:
        _dispatch(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        return 130
    except (ValueError, OSError, AssertionError) as error:  # the zoo and SB3 check their input with assert
        if os.environ.get("SB3_DTQN_TRACEBACK") or not str(error):
            raise
        print(f"sb3-dtqn: error: {error}", file=sys.stderr)
        return 1
    return 0
