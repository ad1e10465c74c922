import re
import runpy
import shlex
import shutil
import sys
from types import ModuleType, SimpleNamespace
from unittest.mock import create_autospec

import huggingface_hub
import pytest
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_dtqn import DTQN
from tests.helpers import ROOT, cli
from tests.study.in_process import in_process

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STEPS = 32
SHORT = {
    "train": "-n 32 --no-progress",
    "compare": "-n 32 --seeds 1 --eval-episodes 1 --held-episodes 0 --max-steps 20",
}
SHORT |= {
    "eval": "--eval-episodes 1 --held-episodes 0 --max-steps 20",
    "enjoy": "-n 3",
    "tune": "-n 32 --max-total-trials 1",
}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    """The benchmarks' commands, and the estimate of the paper's large networks, are too slow for a test."""
    if page.name in ("results.md", "paper.md"):
        return []
    return re.findall(r"^sb3-dtqn (\w.*)", page.read_text(), re.MULTILINE)


def run_commands(page):
    """Cut short."""
    for line in commands(page):
        command, *flags = shlex.split(line, comments=True)
        with in_process():
            cli(command, *flags, *SHORT.get(command, "").split(), *(["-n", 64] if "--resume" in flags else []))


def shortened(learn):
    def short(model, total_timesteps, *args, **kwargs):
        model.learning_starts = 0
        return learn(model, min(total_timesteps, STEPS), *args, **kwargs)

    return short


@pytest.mark.parametrize("page", [p for p in PAGES if commands(p) or examples(p)], ids=lambda page: page.name)
@pytest.mark.slow
def test_a_pages_commands_and_python_run_from_top_to_bottom(page, monkeypatch):
    for algorithm in (DTQN, OffPolicyAlgorithm, OnPolicyAlgorithm):
        monkeypatch.setattr(algorithm, "learn", shortened(algorithm.learn))
    for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        monkeypatch.setenv(name, "dummy")
    run_commands(page)
    hub = dict(create_repo=lambda name, **_: SimpleNamespace(repo_id=name), hf_hub_download=lambda _, name: name)
    hub["upload_file"] = lambda path_or_fileobj, path_in_repo, **_: shutil.copy(path_or_fileobj, path_in_repo)
    for name, stand_in in hub.items():
        monkeypatch.setattr(
            huggingface_hub, name, create_autospec(getattr(huggingface_hub, name), side_effect=stand_in)
        )
    monkeypatch.setitem(sys.modules, "page", script := ModuleType("page"))
    for number, code in enumerate(examples(page), 1):
        code = code.replace("episodes=100", "episodes=3")
        exec(compile(code, f"{page.name}, example {number}", "exec"), vars(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_reference_is_what_the_settings_say():
    script = runpy.run_path(str(ROOT / "scripts/reference.py"))
    assert script["PAGE"].read_text() == script["page"](), "run scripts/reference.py"
