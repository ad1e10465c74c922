"""``sb3-dtqn compare``: runs a study's unfinished jobs, and then writes its report."""

import re
import signal
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from sb3_dtqn.checks import check_count
from sb3_dtqn.report.write import write_report
from sb3_dtqn.runs.budget import whole_budget
from sb3_dtqn.runs.grid import Grid, Job
from sb3_dtqn.runs.status import INTERVAL, PREFIX
from sb3_dtqn.study.estimate import print_estimates
from sb3_dtqn.study.plan import check_folder, plan
from sb3_dtqn.study.presets import describe_protocol
from sb3_dtqn.study.workers import LocalWorkers, RayWorkers, share_out


def compare(flags: dict[str, Any]) -> None:
    for name in ("save_freq", "n_jobs", "num_threads"):
        if flags[name] is not None:
            check_count(f"--{name.replace('_', '-')}", flags[name])
    if flags["ray_address"] and flags["n_jobs"]:
        raise ValueError("On Ray, the cluster's cores and --num-threads decide how many runs go at once: drop --n-jobs")
    grid, root = plan(flags), Path(flags["out"]).resolve()
    check_folder(grid, root)
    if grid.preset:
        print(describe_protocol(grid), flush=True)
    jobs = grid.jobs(root)
    waiting = [job for job in jobs if not job.scores.exists()]
    # Runs with a budget of minutes default to one thread. An equal share of the cores would depend on how many runs are
    # left, so a minute would buy different amounts of training.
    threads = flags["num_threads"] or (1 if grid.minutes or flags["ray_address"] else None)
    n_jobs, num_threads = share_out(len(waiting), flags["n_jobs"], threads, flags["device"])
    if flags["dry_run"]:
        return print_estimates(grid, jobs, n_jobs, num_threads=num_threads, device=flags["device"])

    try:
        lock = FileLock(root / "study.lock").acquire(blocking=False)
    except Timeout:
        raise ValueError(f"Another process is running the study in {root}: stop it first, or wait for it") from None
    with lock:
        check_folder(grid, root)
        grid.write(root)
        print(f"Runs finished so far: {len(jobs) - len(waiting)} of {len(jobs)}", flush=True)
        for job in waiting:
            job.error.unlink(missing_ok=True)
            job.progress.unlink(missing_ok=True)
        options = {"save_freq": flags["save_freq"], "num_threads": num_threads, "device": flags["device"]}
        if waiting and flags["ray_address"]:
            _watch(grid, waiting, RayWorkers(waiting, flags["ray_address"], options))
        elif waiting:
            _watch(grid, waiting, LocalWorkers(waiting, n_jobs, options))
        write_report(root, root)
    if failed := sum(job.failed for job in jobs):
        raise ValueError(f"{failed} of {len(jobs)} runs failed: see the report. The same command tries them again")


def _watch(grid: Grid, jobs: list[Job], workers: LocalWorkers | RayWorkers) -> None:
    """Shows the jobs' progress until all have ended. Ctrl-C and SIGTERM stop them."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    left: dict[Job, TaskID | None] = dict.fromkeys(jobs)
    theirs = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with closing(workers), Progress(*columns) as progress:
            overall = progress.add_task("Runs", total=len(jobs))
            shown = time.monotonic()
            while left:
                if time.monotonic() > shown + INTERVAL:
                    shown = time.monotonic()
                    progress.console.out(_status(left, len(jobs)), highlight=False)
                for job, ending in workers.poll().items():
                    job.folder.mkdir(parents=True, exist_ok=True)
                    # List the folder rather than call exists(), since NFS may have cached that these files were
                    # missing.
                    if {job.scores, job.error}.isdisjoint(job.folder.iterdir()):
                        job.error.write_text(ending, encoding="utf-8")
                    outcome = "finished" if job.scores.exists() else f"FAILED. {job.error.read_text('utf-8')}"
                    progress.console.out(f"{job}: {outcome}", highlight=False)
                    progress.advance(overall)
                    if (bar := left.pop(job)) is not None:
                        progress.remove_task(bar)
                for job, bar in left.items():
                    with suppress(FileNotFoundError, ValueError):  # the job hasn't started, or is writing the file
                        spent = int(job.progress.read_text())
                        if bar is None:
                            total, unit = round(whole_budget(grid.spec(job))), " (seconds)" if grid.minutes else ""
                            bar = left[job] = progress.add_task(f"{job}{unit}", total=total, completed=spent)
                        progress.update(bar, completed=spent)
                time.sleep(0.25)
    except KeyboardInterrupt:
        print("Stopped. The same command carries on from the last checkpoints")
        raise
    finally:
        signal.signal(signal.SIGTERM, theirs)


def _status(left: dict[Job, TaskID | None], n_jobs: int) -> str:
    """The last line of progress of each run that is under way."""
    lines = [f"{PREFIX}{n_jobs - len(left)} of {n_jobs} runs have ended"]
    for job in (job for job, bar in left.items() if bar is not None):
        with suppress(OSError):
            own = re.findall(f"^{PREFIX}(.*)", (job.folder / "log.txt").read_text("utf-8", "replace"), re.MULTILINE)
            lines += [f"  {job}: {line}" for line in own[-1:]]
    return "\n".join(lines)
