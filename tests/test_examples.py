import runpy
import sys

import pytest

from tests.helpers import ROOT


def run(example, steps, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(example), "--steps", str(steps)])
    runpy.run_path(str(example), run_name="__main__")


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("[a-z]*.py")), ids=lambda path: path.name)
@pytest.mark.slow
def test_example_runs(example, monkeypatch, capsys):
    run(example, 128, monkeypatch)
    assert "Trained for 128 steps" in capsys.readouterr().out


@pytest.mark.slow
def test_the_resumable_example_carries_on(monkeypatch, capsys):
    for steps in (16, 32):
        run(ROOT / "examples/resumable_dtqn.py", steps, monkeypatch)
    assert "Starting at step 16\n" in capsys.readouterr().out
