"""The emulator's own options, PAL games, and the compiled finder across an upgrade."""

import json
import os
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from sb3_dtqn import AtariPreprocessing, AtariSprites, load_agent, make_agent, save_agent
from sb3_dtqn.runs.folder import RunFolder
from sb3_dtqn.runs.grid import Grid
from sb3_dtqn.spaces import AREA
from tests.helpers import BREAKOUT, ROOT, cli, python, refused
from tests.study.in_process import in_process

pytestmark = pytest.mark.filterwarnings("ignore:.*collapsed")
AIR_RAID, V5 = "AirRaidNoFrameskip-v4", "ALE/Breakout-v5"


def tables(game, steps=300, **settings):
    env = AtariSprites(gym.make(game), terminal_on_life_loss=False, **settings)
    env.reset(seed=0)
    return np.array([env.step(action)[0] for action in np.random.default_rng(0).integers(4, size=steps)])


def test_the_sky_of_a_pal_game_is_never_a_sprite():
    assert tables(AIR_RAID)[:, :-1, AREA].max() < 10_000 < tables(AIR_RAID, version=1)[:, :-1, AREA].max()
    np.testing.assert_array_equal(tables(BREAKOUT, 50), tables(BREAKOUT, 50, version=1))


def version(env):
    return env.get_attr("sprite_settings")[0]["version"]


def test_an_older_agents_file_keeps_its_finder(monkeypatch):
    model = make_agent(AIR_RAID, n_envs=1)
    save_agent(model, "new.safetensors")
    with monkeypatch.context() as older:
        older.setattr("sb3_dtqn.agents.layout.FORMAT", 2)
        save_agent(model, "old.safetensors")
    save_agent(load_agent("old.safetensors"), "again.safetensors")
    assert [version(load_agent(f"{name}.safetensors").get_env()) for name in ("new", "old", "again")] == [2, 1, 1]


@pytest.mark.slow
def test_an_older_run_and_study_keep_their_finder():
    compare = ["compare", "--env", AIR_RAID, "-n", 4, "--eval-episodes", 1, "--held-episodes", 0, "--max-steps", 2]
    compare += ["--no-opening", "-params", "n_envs:1", "--seeds", 1]
    with in_process():
        cli(*compare)
        run = RunFolder(Grid.read(Path("study")).jobs(Path("study"))[0].run)
        assert version(run.make_env()) == 2
        run.args_file.write_text(
            run.args_file.read_text().replace("sb3_dtqn_format\n    - 2", "sb3_dtqn_format\n    - 1")
        )
        study = Path("study/study.json")
        study.write_text(json.dumps({**json.loads(study.read_text()), "format": 1}))
        with pytest.warns(UserWarning, match="carries on with the env_wrapper"):
            cli(*compare, 2)
    assert [version(RunFolder(path).make_env()) for path in RunFolder.under(Path("study"))] == [1, 1]


@pytest.mark.slow
def test_compiled_code_is_not_kept_when_what_it_takes_from_another_file_changes():
    for name in ("__init__.py", "__init__.pyi", "spaces.py", "checks.py", "envs/pieces.py", "migrations/names.py"):
        Path("sb3_dtqn", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / "sb3_dtqn" / name, Path("sb3_dtqn", name))
    Path("user.py").write_text(
        "from sb3_dtqn.envs.pieces import MAX_PIECES, REACH, compiled\n"
        "@compiled\ndef read(): return REACH, MAX_PIECES\n"
        "print(read(), sum(read.stats.cache_hits.values()))"
    )

    def after(name, old, new):
        path = Path("sb3_dtqn", name)
        path.write_text(path.read_text().replace(old, new))
        return python("-B", "user.py", env={**os.environ, "NUMBA_CACHE_DIR": "numba"}).strip()

    assert [after("spaces.py", "", "") for _ in range(2)] == ["(2, 512) 0", "(2, 512) 1"]
    assert after("envs/pieces.py", "REACH = 2", "REACH = 3") == "(3, 512) 0"
    assert after("spaces.py", "MAX_PIECES = 512", "MAX_PIECES = 513") == "(3, 513) 0"


def test_a_games_memory_trains_as_any_vector_does(capsys):
    Path("mine.yml").write_text("extends: dtqn\natari: {env_kwargs: {obs_type: ram}}")
    for config, settings in (
        ("dtqn", dict(env_kwargs=dict(obs_type="ram"))),
        ("dtqn,env_kwargs.obs_type=ram", {}),
        ("mine.yml", {}),
    ):
        model = make_agent(V5, config, n_envs=1, learning_starts=4, warm_up_rewards=0, **settings).learn(8)
        assert model.observation_space.shape == (128,) and model._n_updates
    save_agent(model, "ram.safetensors")
    flags = ["-n", 4, "--env-kwargs", "obs_type:'ram'", "-params", "n_envs:1"]
    cli("train", "--env", V5, "-i", "ram.safetensors", *flags)
    cli("eval", "logs/dtqn/ALE-Breakout-v5_1", "--eval-episodes", 1, "--held-episodes", 1, "--max-steps", 5)
    output = capsys.readouterr().out
    assert "All of its weights are kept" in output and "sees pixels" not in output


def test_continuous_actions_are_told_what_to_do(capsys):
    for wrapper in (AtariSprites, AtariPreprocessing):
        with pytest.raises(ValueError, match="leave continuous=True out"):
            wrapper(gym.make(V5, continuous=True))
    threaded = ["train", "--env", V5, "-conf", "dtqn/conv", "--vec-env", "ale", "--env-kwargs", "continuous:True"]
    assert "leave continuous=True out" in refused(capsys, *threaded)
