"""Finding the runs under a folder, for a report: a study's, or any of the zoo's."""

import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

from sb3_dtqn.checks import NewerFormatError
from sb3_dtqn.report.reading import read_run, time_budget
from sb3_dtqn.report.record import FINAL, Record
from sb3_dtqn.runs.folder import RunFolder
from sb3_dtqn.runs.grid import SETTINGS_FILE, Grid, baselines_path


def read_records(root: Path) -> list[Record]:
    """Every run under the folder, and every one that a study there has yet to start."""
    if not root.is_dir():
        raise ValueError(f"{root} isn't a folder: give a study's folder, or a log folder such as logs")
    records, studies = [], _read_studies(root)
    for study, grid in studies.items():
        for job in grid.jobs(study):
            record = Record(job.config, job.env, job.seed, job.folder.relative_to(root).as_posix())
            if job.run is not None:
                read_run(record, RunFolder(job.run, trusted=False), job.scores, baselines_path(grid, job))
            config = grid.configs[job.config]
            record.settings = [config["algo"], config["entries"][job.env], grid.vec_env, grid.epsilon, grid.max_steps]
            record.settings.append(time_budget(vars(grid)))
            if job.failed:
                record.status, record.note = "failed", job.error.read_text("utf-8", "replace")
            elif record.status == "finished" and FINAL not in record.scores:
                record.status = "unfinished"
            records.append(record)
    for run in RunFolder.under(root):
        if not any(run.is_relative_to(study / "runs") for study in studies):
            records.append(Record("", "", None, run.relative_to(root).as_posix()))
            read_run(records[-1], folder := RunFolder(run, trusted=False), folder.scores_file)
    if not records:
        raise ValueError(f"There is no run under {root}: give a study's folder, or a log folder such as logs")
    _tell_settings_apart(records)
    return records


def _read_studies(root: Path) -> dict[Path, Grid]:
    studies = {}
    for path in sorted(root.rglob(SETTINGS_FILE)):
        try:
            studies[path.parent] = Grid.read(path.parent)
        except (ValueError, OSError) as error:
            if isinstance(error, NewerFormatError) and path.with_name("runs").is_dir():
                raise
            warnings.warn(f"Leaving {path} out of the report: it is another program's, or {error}", stacklevel=2)
    return studies


def _tell_settings_apart(records: list[Record]) -> None:
    """Numbers the configs that share a name but differ in settings, so that their runs aren't pooled as seeds."""
    seen: dict[tuple[str, str], list[Any]] = defaultdict(list)
    names = [record.config for record in records]
    for record in records:
        known = seen[record.config, record.env]
        if record.settings not in known:
            known.append(record.settings)
        if number := known.index(record.settings):
            record.config += f" ({number + 1})"
    ambiguous = {name for (name, _), known in seen.items() if len(known) > 1}
    for record, name in zip(records, names, strict=True):
        record.ambiguous = name in ambiguous
