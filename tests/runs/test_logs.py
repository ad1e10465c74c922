"""Run folders that were copied, cut short or robbed of a file."""

import os
import shutil
from pathlib import Path

import pytest
from stable_baselines3.common.callbacks import BaseCallback
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from sb3_dtqn.report.finding import read_records
from sb3_dtqn.runs.folder import RunFolder
from tests.callbacks.test_checkpoint import contents
from tests.helpers import cli

pytestmark = pytest.mark.filterwarnings("ignore:.*collapsed")
CONFIG = """
CartPole-v1: {policy: MlpPolicy, n_timesteps: 60, learning_starts: 50, buffer_size: 99, normalize: true,
  frame_stack: 4, env_kwargs: {max_episode_steps: 5}, callback: tests.runs.test_logs.PowerCut}
"""
RUN, BOARD = "logs/dtqn/CartPole-v1_1", "tb/CartPole-v1/DTQN_1"


class PowerCut(BaseCallback):
    def _on_step(self):
        if self.num_timesteps == 38 and not Path("restored").exists():
            raise SystemExit
        return True


def stopped_run(*flags):
    Path("mine.yml").write_text(CONFIG)
    flags = ["--algo", "dtqn", "-conf", "mine.yml", "--save-freq", 20, "--eval-freq", -1, "--no-progress", *flags]
    with pytest.raises(SystemExit):
        cli("train", "--env", "CartPole-v1", "-f", "a/logs", "--log-interval", 1, *flags)
    Path("restored").touch()
    return Path("a", RUN)


@pytest.mark.parametrize(
    ("copied", "run", "board"),
    [(None, f"a/{RUN}", f"a/{BOARD}"), ("a", f"b[1]/{RUN}", f"b[1]/{BOARD}"), (f"a/{RUN}", "b[1]", "b[1]/tensorboard")],
)
def test_a_run_or_its_copy_has_continuous_logs_of_its_own(copied, run, board):
    stopped_run("-tb", "a/tb")
    before = contents(Path("a"))
    if copied:
        shutil.copytree(copied, "b[1]")
    cli("train", "--resume", run)
    assert not copied or contents(Path("a")) == before
    for rank, path in enumerate(sorted(Path(board).iterdir(), key=lambda path: path.stat().st_mtime_ns)):
        path.rename(path.with_name(f"events.out.tfevents.{rank}"))  # both may be of the same second
    events = EventAccumulator(board, {"tensors": 0}).Reload().Tensors("rollout/ep_len_mean")
    assert [event.step for event in events] == list(range(5, 61, 5))
    assert read_records(Path(run))[0].curve[:, 0].tolist() == list(range(5, 61, 5))


@pytest.mark.parametrize(("kept", "games"), [(None, 8), (9, 8), (-1, 11)])
def test_a_lost_or_cut_monitor_file_is_readable_after_a_resume(kept, games):
    monitor = stopped_run() / "0.monitor.csv"
    if kept is None:
        monitor.unlink()
    else:  # within the header, or within the fourth game
        os.truncate(monitor, kept if kept > 0 else len(b"".join(monitor.read_bytes().splitlines(True)[:5])) + 3)
    cli("train", "--resume", monitor.parent)
    (record,) = read_records(monitor.parent)
    assert (record.curve[:, 2].tolist(), record.note) == ([5] * games, "")


def test_eval_needs_no_replay_file_and_takes_none_for_a_setting(capsys):
    run = stopped_run("-params", "frame_stack:None")
    (run / "checkpoints/20.replay").unlink()
    cli("eval", run, "--held-episodes", 0)
    assert "after 20 steps" in capsys.readouterr().out

    args = run / "CartPole-v1/args.yml"
    text = args.read_bytes()
    for size in range(0, text.index(b"verbose"), 13):
        args.write_bytes(text[:size])
        with pytest.raises(ValueError, match=r"args\.yml is damaged or cut off"):
            _ = RunFolder(run).args
