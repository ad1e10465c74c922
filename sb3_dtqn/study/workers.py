"""Where a study's jobs run: local processes, or the tasks of a Ray cluster."""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

import torch as th

from sb3_dtqn.runs.grid import Job
from sb3_dtqn.study.job import run_job

_SECONDS_TO_STOP = 120
Outcomes = dict[Job, str]  # for each ended job, the message to show if it left neither scores nor an error


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def local_gpus(device: str) -> list[str]:
    """The GPUs to share out, as ``CUDA_VISIBLE_DEVICES`` names them."""
    if device not in ("auto", "cuda"):
        return []
    count = th.cuda.device_count()
    return os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]


def share_out(n_runs: int, n_jobs: int | None, num_threads: int | None, device: str) -> tuple[int, int]:
    """How many runs go at once, and the threads of each. By default there is one run per GPU, or else one per core."""
    cores = count_cores()
    n_jobs = min(n_jobs or len(local_gpus(device)) or max(cores // (num_threads or 1), 1), max(n_runs, 1))
    allowed = int(os.environ.get("OMP_NUM_THREADS", "").split(",")[0] or cores)  # OpenMP takes a list, outermost first
    return n_jobs, num_threads or max(min(cores // n_jobs, allowed), 1)


class LocalWorkers:
    def __init__(self, jobs: list[Job], n_jobs: int, options: dict[str, Any]) -> None:
        self.waiting, self.n_jobs, self.options = list(jobs), n_jobs, options
        self.gpus = local_gpus(options["device"])
        self.slots: dict[int, tuple[Job, subprocess.Popen]] = {}

    def poll(self) -> Outcomes:
        ended = {}
        for slot, (job, process) in list(self.slots.items()):
            if process.poll() is not None:
                ended[job] = f"Its process ended with status {process.returncode}"
                process.communicate()  # closes its pipe
                del self.slots[slot]
        for slot in range(self.n_jobs):
            if slot not in self.slots and self.waiting:
                job = self.waiting.pop(0)
                self.slots[slot] = job, self._start(job, slot)
        return ended

    def _start(self, job: Job, slot: int) -> subprocess.Popen:
        environment = {**os.environ, "OMP_NUM_THREADS": str(self.options["num_threads"])}
        if self.gpus:
            environment["CUDA_VISIBLE_DEVICES"] = self.gpus[slot % len(self.gpus)]
        task = json.dumps([str(job.root), job.config, job.env, job.seed, self.options])
        job.folder.mkdir(parents=True, exist_ok=True)
        with open(job.folder / "log.txt", "a") as log:
            command = [sys.executable, "-m", "sb3_dtqn.study.workers", task]
            return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log)

    def close(self) -> None:
        for _, process in self.slots.values():
            assert process.stdin is not None
            process.stdin.close()  # this tells the worker to checkpoint and exit
        for _, process in self.slots.values():
            process.wait()


def _run_job_in(folder: Path, job: Job, **options: Any) -> None:
    """Runs a job in the command's working directory, since an environment may open files by relative paths."""
    if folder.is_dir():
        os.chdir(folder)
    if os.name == "posix":  # Ray blocks SIGINT, which a cancelled run needs in order to exit after its checkpoint
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    run_job(job, **options)


class RayWorkers:
    """Ray starts a task again when its node dies, and the job then carries on from its checkpoint."""

    def __init__(self, jobs: list[Job], address: str, options: dict[str, Any]) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            import ray
        except ImportError as error:
            raise ValueError("--ray-address needs Ray: install sb3-dtqn with its [ray] extra") from error
        self.ray = ray
        ray.init(address=address, log_to_driver=False)
        largest = max(node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"])
        if 0 < largest < options["num_threads"]:  # a cluster with no cores is still waiting for its workers
            ray.shutdown()
            raise ValueError(f"--num-threads {options['num_threads']} fits no node: the largest has {largest:g} cores")
        on_gpu = options["device"] != "cpu" and "GPU" in ray.cluster_resources()
        remote: Any = ray.remote(num_cpus=options["num_threads"], num_gpus=int(on_gpu), max_calls=1, max_retries=5)
        task = remote(_run_job_in)
        self.running = {task.remote(Path.cwd(), job, **options): job for job in jobs}

    def poll(self) -> Outcomes:
        ended = {}
        for result in self.ray.wait(list(self.running), num_returns=len(self.running), timeout=0)[0]:
            job = self.running.pop(result)
            try:
                self.ray.get(result)
                ended[job] = "Its task left nothing here: every node must see the study's folder at the same path"
            except self.ray.exceptions.RayError as error:
                ended[job] = f"Its task failed. Do all nodes have the package, and share the study's folder? {error}"
        return ended

    def close(self) -> None:
        for result in self.running:
            self.ray.cancel(result)  # the task sees this as Ctrl-C, so it checkpoints and exits
        self.ray.wait(list(self.running), num_returns=len(self.running), timeout=_SECONDS_TO_STOP)
        self.ray.shutdown()


def end_with_study() -> None:
    """Makes this worker checkpoint and exit when its stdin closes, which happens however the study's process ends."""

    def watch() -> None:
        os.read(0, 1)
        signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the study's process closes our stdin
    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    end_with_study()
    root, config, env, seed, options = json.loads(sys.argv[1])
    run_job(Job(Path(root), config, env, seed), **options)
