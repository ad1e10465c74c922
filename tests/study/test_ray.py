"""Ray's head asks cloud metadata addresses about its machine, so it runs only in a network namespace of its own."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import pytest
from stable_baselines3.common.callbacks import BaseCallback

from sb3_dtqn import DTQN
from sb3_dtqn.runs.folder import RunFolder
from tests.helpers import ROOT

pytestmark = pytest.mark.skipif(find_spec("ray") is None, reason="needs Ray")


class Kill(BaseCallback):
    """Kills the first worker that gets past the checkpoint."""

    def _on_training_start(self):
        self.fresh = not self.model.num_timesteps

    def _on_step(self):
        if self.fresh and self.num_timesteps == 60:
            os.kill(os.getpid(), signal.SIGKILL)
        return True


def isolated():
    """The words that run a command with nothing but a loopback of its own."""
    for flag in ("-n", "-rn") if shutil.which("unshare") else ():
        words = ["unshare", flag, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        if subprocess.run([*words, "true"], capture_output=True).returncode == 0:
            return words
    pytest.skip("needs unshare and ip, to keep Ray off the network")


class CtrlC(BaseCallback):
    """Interrupts the study's own process, and then takes its time."""

    def _on_step(self):
        if self.num_timesteps == 12:
            os.kill(int(Path("study.pid").read_text()), signal.SIGINT)
        time.sleep(0.5 * (self.num_timesteps >= 12))
        return True


def study_on_ray(callback):
    entry = f"policy: MlpPolicy, n_timesteps: 80, learning_starts: 4, callback: tests.study.test_ray.{callback}"
    Path("tiny.yml").write_text(f"default: {{{entry}}}")
    command = "-m sb3_dtqn compare --algo dtqn -conf tiny.yml --env CartPole-v1 --seeds 1 --save-freq 40 --device cpu"
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # short, since Ray's sockets go there
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        env = dict(RAY_TMPDIR=home, HOME=home, PYTHONPATH=path, RAY_USAGE_STATS_ENABLED="0", RAY_worker_niceness="0")
        env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this makes the node's address 127.0.0.1
        words = [*isolated(), sys.executable, *command.split(), "--ray-address", "local"]
        with subprocess.Popen(words, env={**os.environ, **env}) as study:
            Path("study.pid").write_text(str(study.pid))
            return study.wait(timeout=300)


JOB = Path("study/runs/tiny/CartPole-v1/seed_1")


def test_a_run_resumes_when_its_worker_dies():
    assert study_on_ray("Kill") == 0
    assert "Resuming at step 40 of 80" in (JOB / "log.txt").read_text() and (JOB / "scores.json").exists()
    assert DTQN.load(JOB / "dtqn/CartPole-v1_1/CartPole-v1.zip")._n_updates == (80 - 4) // 4


def test_ctrl_c_leaves_a_checkpoint():
    assert study_on_ray("CtrlC") == 130
    (step,) = RunFolder(JOB / "dtqn/CartPole-v1_1").checkpoints.steps()
    assert 12 <= step < 40
