"""Every flag and number of the environments, networks, evaluation and callbacks, given what it doesn't take."""

from functools import partial
from math import inf, nan

import gymnasium as gym
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env

import sb3_dtqn as ours
from sb3_dtqn.envs.atari import get_protocol
from sb3_dtqn.envs.threaded import ThreadedAtari
from sb3_dtqn.evaluation.baselines import play_baselines
from sb3_dtqn.evaluation.play import play
from sb3_dtqn.nets.extractors import DCQNSettings
from sb3_dtqn.nets.heads import Histogram
from sb3_dtqn.nets.history import HistoryExtractor
from sb3_dtqn.nets.policies import QPolicy
from tests.helpers import BREAKOUT, ROOT, Toy, images, python

ATARI, WINDOW = images(4, 84, 84), ours.HistoryWrapper(Toy(), 2).observation_space
TOY = make_vec_env(Toy)
policy = partial(QPolicy, Toy().observation_space, Toy().action_space, lambda _: 1e-3)

FLAG, NUMBER = ["false", nan, -1, [True]], ["false", "1", nan, -1, inf, [1]]
COUNT = [*NUMBER, 2.5]
WIDTHS = ["64", 64, *([value] for value in [*COUNT, 0])]
STEMS = ["false", 3, [8, 2, 2], *([[8, 2, value]] for value in COUNT), *([[value, 2, 2]] for value in COUNT)]
PROTOCOL = dict.fromkeys(vars(get_protocol()), FLAG)


def settings_of(extractor):
    kinds = {bool: FLAG, int: [*COUNT, 0], float: NUMBER}
    declared = [DCQNSettings] if extractor is ours.DCQNExtractor else [extractor.layers, extractor.tokenizer.Options]
    fields = {name: field for each in declared for name, field in each.model_fields.items()}
    settings = {name: kinds.get(field.annotation, [*COUNT, *STEMS]) for name, field in fields.items()}
    if "depth" in settings:
        settings["depth"] = COUNT  # 0 is the network without attention
    return {**settings, "dense": WIDTHS, "features_dim": [*COUNT, 0], "size": COUNT}


EXTRACTORS = [ours.DTQNExtractor, ours.ProjectionDTQNExtractor, ours.ConvDTQNExtractor, ours.DCQNExtractor]
CALLS = [
    *((partial(extractor, ATARI), settings_of(extractor)) for extractor in EXTRACTORS),
    (partial(HistoryExtractor, WINDOW), settings_of(HistoryExtractor)),
    (partial(policy), dict(dueling=FLAG, normalize_images=FLAG, net_arch=WIDTHS, head=["false", nan])),
    (partial(Histogram, 0, 1), dict(n_bins=COUNT)),
    (partial(ours.HistoryWrapper, Toy()), dict(context_length=COUNT)),
    (partial(ours.AtariPreprocessing, Toy()), PROTOCOL),
    (partial(ours.make_atari, BREAKOUT), dict(n_envs=COUNT, seed=COUNT, vec_env=COUNT, render_mode=COUNT, **PROTOCOL)),
    (
        partial(ThreadedAtari, BREAKOUT, n_envs=1, protocol=get_protocol()),
        dict(n_envs=COUNT, num_threads=[*COUNT, 0], override_existing=FLAG),
    ),
    (partial(ours.VecRepeatPenalty, TOY), dict(penalty=NUMBER, patience=COUNT)),
    (partial(ours.EpisodeEpsilonCallback), dict(start=NUMBER, end=NUMBER, decay_episodes=COUNT, verbose=COUNT)),
    (partial(ours.EvalEpsilonCallback), dict(epsilon=NUMBER, verbose=COUNT)),
    (partial(ours.StopTrainingOnGames, max_episodes=1), dict(max_episodes=COUNT, verbose=COUNT)),
    (
        partial(ours.EpisodeEvalCallback),
        dict.fromkeys(["eval_env", "eval_freq", "n_eval_episodes", "max_steps", "verbose"], COUNT)
        | dict(epsilon=NUMBER, log_path=[True, 1], best_model_save_path=[True, 1]),
    ),
    (partial(play, TOY, None, 1), dict(epsilon=NUMBER, max_steps=COUNT, seed=COUNT)),
    (partial(play_baselines, TOY, 1, held_games=1, max_steps=1, seed=0), dict(held_games=COUNT, seed=COUNT)),
]


@pytest.mark.parametrize(("call", "arguments"), CALLS, ids=[call.func.__name__ for call, _ in CALLS])
def test_bad_values_are_named(call, arguments):
    for name, values in arguments.items():
        for value in values:
            with pytest.raises(ValueError, match=name):
                call(**{name: value})
                pytest.fail(f"{name}={value!r} was accepted")


def test_flags_as_numbers_and_verbose_as_a_flag_still_work():
    assert get_protocol(terminal_on_life_loss=0, centre_crop=1).centre_crop is True
    assert ours.EvalEpsilonCallback(verbose=True).verbose == 1


def test_the_penalty_needs_a_vec_env_with_discrete_actions():
    for env in (gym.make("CartPole-v1"), make_vec_env("Pendulum-v1")):
        with pytest.raises(ValueError, match="VecEnv with Discrete actions"):
            ours.VecRepeatPenalty(env)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(ours.DTQNExtractor, ATARI, per_frame=True, motion_gain=4), "motion_gain=4 has no effect with per_f"),
        (partial(ours.DCQNExtractor, images(1, 9, 9), motion_gain=4), "motion_gain=4 has no effect on a single"),
        (partial(ours.DTQNExtractor, images(9, 9), per_frame=True), "per_frame=True has no effect on a single"),
        (partial(ours.DCQNExtractor, images(2, 9, 9), stem=[], batch_norm=True), "batch_norm=True has no effect"),
        (partial(HistoryExtractor, WINDOW, dense=[], layer_norm=True), "layer_norm=True has no effect"),
    ],
)
def test_a_setting_with_nothing_to_act_on_warns(call, message):
    with pytest.warns(UserWarning, match=message):
        call()


@pytest.mark.filterwarnings("error")
def test_presets_and_settings_that_are_off_dont_warn():
    ours.DTQNExtractor(images(28, 28))
    ours.DTQNExtractor(ATARI, per_frame=True, motion_gain=1)


LIMITS = {
    "HistoryWrapper(Toy(), 10**6)": "context_length is 1,000,000, which would take about 128.0 TB",
    "HistoryWrapper(Toy(images(3, 900, 900)), 4000)": "context_length=4000 with these observations",
    "make_atari(BREAKOUT, 10**5)": "n_envs is 100,000, which would take about 100.0 GB of memory. The limit is 4,096",
    "make_atari(BREAKOUT, 4000, vec_env='subproc')": "n_envs=4000 with vec_env='subproc'",
    "DTQNExtractor(ATARI, patch_size=1)": "patch_size=1 on (4, 84, 84) images is 7,056",
    "ProjectionDTQNExtractor(images(5000, 5, 5, 1))": "one token a plane",
    "DTQNExtractor(ATARI, patch_size=10**5)": "patch_size=100000",
    "DTQNExtractor(ATARI, width=10**6)": "width=1000000",
    "DTQNExtractor(ATARI, width=8000)": "width=8000",
    "DTQNExtractor(ATARI, width=2, depth=10**6)": "depth is 1,000,000",
    "DTQNExtractor(ATARI, ff_ratio=10**9)": "ff_ratio=1000000000",
    "DTQNExtractor(ATARI, features_dim=10**9)": "features_dim",
    "ProjectionDTQNExtractor(images(1000, 1000), width=2000)": "width=2000 on frames of 1000x1000",
    "DCQNExtractor(ATARI, dense=[np.int32(10**5)] * 2)": "dense=",
    "DCQNExtractor(ATARI, stem=[(10**9, 8, 4)])": "stem=",
    "ConvDTQNExtractor(ATARI, stem=[(10**6, 1, 1)])": "stem=",
    "DTQN('MlpPolicy', Toy(), policy_kwargs=dict(net_arch=[10**6] * 2))": "net_arch=",
    "DTQN('MlpPolicy', Toy(), buffer_size=9, loss='hl_gauss', value_range=(0, 1), n_bins=10**9)": "n_bins",
}


@pytest.mark.skipif(th.version.cuda is not None, reason="CUDA's libraries alone take more than the cap")
@pytest.mark.slow
def test_limits_are_refused_under_a_memory_cap():
    pytest.importorskip("resource")
    code = f"""
import resource, time
resource.setrlimit(resource.RLIMIT_AS, (4_096_000_000,) * 2)
import numpy as np
from sb3_dtqn import *
from tests.helpers import BREAKOUT, Toy, images
ATARI = images(4, 84, 84)
for call in {list(LIMITS)}:
    start = time.process_time()
    try:
        print("accepted", type(eval(call)))
    except ValueError as error:
        print(error, "(slow)" * (time.process_time() - start > 3))
"""
    for line, expected in zip(python("-c", code, cwd=ROOT).splitlines(), LIMITS.values(), strict=True):
        assert expected in line and "of memory. The limit is" in line and "(slow)" not in line


@pytest.mark.parametrize("ends", [(nan, 1), (0, inf), ("0", 1), (1, 0)])
def test_a_histogram_needs_a_finite_range(ends):
    with pytest.raises(ValueError, match="value_range"):
        Histogram(*ends, 5)
