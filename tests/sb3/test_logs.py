from pathlib import Path

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import load_results
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from sb3_dtqn.sb3.logs import continued_logger, event_files, wind_back_monitors
from tests.helpers import Counter


def test_a_monitor_that_appends_writes_no_header_and_stamps_games_by_t_start():
    env = make_vec_env(lambda: Counter(1), monitor_dir=".", monitor_kwargs=dict(override_existing=False))
    assert Path("0.monitor.csv").read_text() == ""
    wind_back_monitors(env, {Path("0.monitor.csv"): 99}, seconds=10**6)
    env.reset(), env.step([0])
    assert load_results(".")["r"].tolist() == [20] and load_results(".")["t"][0] >= 10**6


def test_tensorboard_purges_from_the_second_start_on():
    def log(logger, *steps):
        for step in steps:
            logger.record("x", 1), logger.dump(step)
        logger.close()

    log(configure("board", ["tensorboard"]), 1, 2, 3, 4)
    event_files(Path("board"))[0].rename("board/events.out.tfevents.0")  # files are ordered by the second
    log(continued_logger(Path("board"), 2, 0), 3)
    assert [event.step for event in EventAccumulator("board", {"tensors": 0}).Reload().Tensors("x")] == [1, 2, 3]
