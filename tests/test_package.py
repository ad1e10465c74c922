import ast
import os
import pickle
import re
import shutil
import subprocess
import sys

import pytest

import sb3_dtqn
from sb3_dtqn.migrations.names import RENAMED
from tests.helpers import BREAKOUT, ROOT, python

LAYERS = "migrations checks files typed spaces graph_space actions sb3 nets envs replay learning evaluation "
LAYERS += "checkpoints callbacks config agents runs viewing report study cli"

# Saved models, buffers and configs name these. One that moves needs a line in `migrations.names.RENAMED`.
STORED_NAMES = {
    "nets.extractors": "DTQNExtractor ProjectionDTQNExtractor ConvDTQNExtractor DCQNExtractor",
    "nets.auto": "AutoPolicy",
    "nets.structured": "GridDTQNExtractor RowDTQNExtractor DictDTQNExtractor VectorExtractor",
    "nets.custom": "TokenDTQNExtractor",
    "nets.sprites": "SpriteDTQNExtractor",
    "nets.player": "PlayerDTQNExtractor",
    "nets.history": "HistoryExtractor",
    "nets.policies": "QPolicy HistoryPolicy MultiInputPolicy ViTPolicy ProjectionPolicy ConvPolicy DCQNPolicy "
    "PlayerPolicy SpritePolicy StandardisedProjectionPolicy "
    "PaperViTPolicy PaperProjectionPolicy PaperConvPolicy PaperDCQNPolicy",
    "replay.buffer": "SequentialReplayBuffer _unpickle_chunk",
    "replay.priorities": "Priorities",
    "learning.loss_switch": "LossSwitch",
    "learning.habits": "Habits",
    "learning.objectives": "HLGauss PaddedHLGauss SquashedHLGauss WideHLGauss",
    "callbacks.games": "GameCount",
    "graph_space": "GraphSpace",
}


@pytest.mark.parametrize("module", STORED_NAMES)
def test_stored_names_still_load(module):
    for name in STORED_NAMES[module].split():
        found = pickle.loads(f"csb3_dtqn.{module}\n{name}\n.".encode())
        assert f"{found.__module__}.{found.__name__}" == RENAMED.get(old := f"sb3_dtqn.{module}.{name}", old)


@pytest.mark.parametrize("old", RENAMED)
@pytest.mark.slow
def test_a_renamed_class_loads_in_a_process_that_has_imported_nothing(old):
    pickled = "c{}\n{}\n.".format(*old.rsplit(".", 1)).encode()
    assert (
        python("-c", f"import pickle; print(pickle.loads({pickled}).__module__)").strip()
        == RENAMED[old].rsplit(".", 1)[0]
    )


def imported_layers(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    assert not any(node.level for node in nodes if isinstance(node, ast.ImportFrom)), f"{path}: a relative import"
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [f"{node.module}.{a.name}" for node in nodes if isinstance(node, ast.ImportFrom) for a in node.names]
    assert not any(name.startswith("unittest") for name in names), f"{path} imports unittest"
    return {name.split(".")[1] for name in names if name.startswith("sb3_dtqn.")} - {"__version__"}


@pytest.mark.parametrize(
    "layer", sorted(path.name for path in (ROOT / "sb3_dtqn").glob("[a-z]*") if path.suffix != ".typed")
)
def test_each_layer_imports_only_from_those_before_it(layer):
    order, path = LAYERS.split(), ROOT / "sb3_dtqn" / layer
    allowed = set(order[: order.index(path.stem) + 1]) - ({"nets"} if layer == "replay" else set())
    for module in path.rglob("*.py") if path.is_dir() else [path]:
        assert imported_layers(module) <= allowed, module


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_load_no_heavy_library(flag):
    loaded = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "sb3_dtqn", flag], capture_output=True, text=True
    )
    assert loaded.returncode == 0 and ("compare" in loaded.stdout or sb3_dtqn.__version__ in loaded.stdout)
    assert "argparse" in loaded.stderr and "torch" not in loaded.stderr


@pytest.mark.slow
def test_a_users_script_that_is_asked_for_help_still_gets_the_names():
    assert python("-c", "from sb3_dtqn import *; print(DTQN.__name__)", "--help") == "DTQN\n"


def test_importing_patches_nothing_and_loads_no_extras():
    code = """
import sys, stable_baselines3 as sb3
before, loaded = (dict(vars(sb3.DQN)), dict(vars(sb3.dqn.dqn)), dict(sb3.DQN.policy_aliases)), set(sys.modules)
from sb3_dtqn import DTQN, AtariSprites, LossSwitchCallback, SequentialReplayBuffer
print(before == (vars(sb3.DQN), vars(sb3.dqn.dqn), sb3.DQN.policy_aliases))
print(sorted({"rl_zoo3", "ray", "optuna", "matplotlib", "numba"} & (set(sys.modules) - loaded)))
"""
    assert python("-c", code).split() == ["True", "[]"]


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_installed_outside_the_checkout(source, tmp_path):
    copy, site = tmp_path / "copy", tmp_path / "site"
    for name in ("sb3_dtqn", "hyperparams", "agents"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        python("-m", "build", "--no-isolation", cwd=copy)  # by way of the source archive
        (requirement,) = copy.glob("dist/*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "test"]):
            subprocess.run(["git", *command], cwd=copy, check=True)
        requirement = f"git+{copy.as_uri()}"
    python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target", site, requirement)
    shutil.rmtree(copy)

    flags = ["--conf-file", "dqn/vit", "--env", BREAKOUT, "-n", 16, "-params", "learning_starts:8"]
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": path, "NUMBA_OPT": "0"}  # this copy compiles the sprite finder anew
    output = python(site / "bin/sb3-dtqn", "train", *flags, cwd=tmp_path, env=variables)
    assert f"Config: {site}/sb3_dtqn/hyperparams/dqn/vit.yml" in output
    assert (tmp_path / f"logs/dqn/{BREAKOUT}_1/{BREAKOUT}.zip").exists()
    snippet = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    shortened = re.sub(r"learn\([\d_]+\)", "learn(600)", snippet)
    shortened += "import sb3_dtqn; print(sb3_dtqn.__file__, sb3_dtqn.load_agent('trained/Asteroids').num_timesteps)"
    output = python("-c", shortened, cwd=tmp_path, env=variables)
    assert "Score" in output and f"{site}/sb3_dtqn/__init__.py" in output
    enjoy = ["enjoy", "trained/Asteroids", "-n", 5, "--video", "out.gif"]
    python(site / "bin/sb3-dtqn", *enjoy, cwd=tmp_path, env=variables)
    assert (tmp_path / "out.gif").stat().st_size > 1000
    assert (site / f"sb3_dtqn-{sb3_dtqn.__version__}.dist-info").exists()
