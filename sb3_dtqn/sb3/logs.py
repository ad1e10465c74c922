"""Reads SB3's monitor files, and rewinds them and TensorBoard's logs to a checkpoint, which neither supports."""

import csv
import glob
import json
import os
import re
import time
from math import isfinite
from pathlib import Path

from stable_baselines3.common.logger import Logger, TensorBoardOutputFormat, configure
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.utils import get_latest_run_id
from stable_baselines3.common.vec_env import VecEnv


def monitor_files(folder: Path) -> list[Path]:
    """The folder's monitor files. SB3's own search treats the folder's name as a glob, and is case-sensitive."""
    return sorted(path for path in folder.iterdir() if path.name.lower().endswith(Monitor.EXT))


def monitor_seconds(env: VecEnv) -> float:
    """The seconds since the monitors started, which is the timestamp that they give a finished game."""
    return time.time() - env.get_attr("t_start", 0)[0]


def wind_back_monitors(env: VecEnv, sizes: dict[Path, int], seconds: float) -> None:
    """Truncates each monitor file to the whole lines within its given size, and sets the clock back to ``seconds``.

    The monitors of ``env`` already have these files open for appending.
    """
    start = time.time() - seconds
    env.env_method("set_wrapper_attr", "t_start", start)
    header, headless = {"t_start": start}, []
    for path, size in sizes.items():
        lines = path.read_bytes()[:size].split(b"\n")[:-1]
        os.truncate(path, sum(len(line) + 1 for line in lines))
        if len(lines) < 2:
            headless.append(path)
        elif lines[0].startswith(b"#{") and lines[0].rstrip().endswith(b"}"):
            header = json.loads(lines[0][1:])  # readers line the files up by their t_start
    for path in headless:  # a monitor that appends writes no header, even to a new file
        columns = env.get_attr("info_keywords", 0)[0] if env.has_attr("info_keywords") else ()
        reset_columns = env.get_attr("reset_keywords", 0)[0] if env.has_attr("reset_keywords") else ()
        ResultsWriter(str(path), {**header}, (*reset_columns, *columns)).close()


def event_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("events.out.tfevents.*"))


def numbered_logger(folder: str, name: str, verbose: int) -> Logger:
    """Logs to a new ``<name>_<number>`` in the folder. SB3 treats the folder as a glob, and so may reuse a number."""
    number = get_latest_run_id(glob.escape(folder), name) + 1
    return configure(os.path.join(folder, f"{name}_{number}"), [*(["stdout"] if verbose else []), "tensorboard"])


def continued_logger(folder: Path, step: int, verbose: int) -> Logger:
    """Logs to an existing TensorBoard folder, and hides the events that it holds from after ``step``."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog

    logger = configure(str(folder), ["stdout", "tensorboard"] if verbose else ["tensorboard"])
    output = logger.output_formats[-1]
    assert isinstance(output, TensorBoardOutputFormat) and output.writer.file_writer is not None
    # TensorBoard only treats a second START event as a restart, and SB3 logs none, so we write two.
    for _ in range(2):
        output.writer.file_writer.add_event(Event(session_log=SessionLog(status=SessionLog.START)), step + 1)
    output.writer.flush()
    return logger


def read_monitor(path: Path) -> tuple[float, list[tuple[float, ...]], str]:
    """Returns a monitor file's start time, each game's (time, length, score), and the unreadable lines' numbers."""
    *whole, tail = path.read_text("utf-8-sig", "replace").replace("\0", "").split("\n")
    lines = {number: line for number, line in enumerate(whole, 1) if line.strip(' \t,;"')}
    if len(lines) < 2:
        raise ValueError("ends before its header does")
    comment, names, *rest = lines
    start = re.search(r'#.*t_start"+: *([\d.e+]+)', lines[comment])  # a spreadsheet would have quoted this JSON
    delimiter = max(",;\t", key=lines[names].count)

    def cells(number: int) -> list[str]:
        return [cell.strip() for cell in next(csv.reader([lines[number]], delimiter=delimiter, skipinitialspace=True))]

    columns = [name.lower() for name in cells(names)]
    if not start or any(columns.count(name) != 1 for name in "rlt"):
        raise ValueError('should begin with the lines #{"t_start": ...} and r,l,t, as SB3\'s Monitor writes them')
    games, unread = [], []
    for number in rest:
        row = cells(number)
        try:
            second, length, score = game = tuple(float(row[columns.index(name)]) for name in "tlr")
            sound = isfinite(second + score) and length.is_integer() and length > 0 and not any(row[len(columns) :])
        except (IndexError, ValueError):
            sound = False
        if sound:
            games.append(game)
        else:
            unread.append(str(number))
    if tail.strip():
        unread.append(f"{len(whole) + 1} (it has no line end, so it may be cut short)")
    return float(start[1]), games, ", ".join(unread)
