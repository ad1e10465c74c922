import re
import sys
from types import ModuleType

import pytest
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from tests.helpers import ROOT, cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STEPS = 32
# These pages' Python opens what their first commands write.
PREPARING = {"agents.md": ("train", "export"), "viewing.md": ("train", "export"), "reports.md": ("compare",)}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def shortened(learn):
    def short(model, total_timesteps, *args, **kwargs):
        model.learning_starts = 0
        return learn(model, min(total_timesteps, STEPS), *args, **kwargs)

    return short


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_a_pages_python_runs_from_top_to_bottom(page, monkeypatch):
    for algorithm in (OffPolicyAlgorithm, OnPolicyAlgorithm):
        monkeypatch.setattr(algorithm, "learn", shortened(algorithm.learn))
    for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        monkeypatch.setenv(name, "dummy")
    for command in PREPARING.get(page.name, ()):
        cli(*re.findall(rf"^sb3-dtqn ({command} .*)", page.read_text(), re.MULTILINE)[0].split())
    monkeypatch.setitem(sys.modules, "page", script := ModuleType("page"))
    for number, code in enumerate(examples(page), 1):
        exec(compile(code, f"{page.name}, example {number}", "exec"), vars(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
