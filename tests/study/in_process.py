from contextlib import contextmanager
from unittest.mock import patch

from sb3_dtqn.study.job import run_job


@contextmanager
def in_process():
    """Has `compare` run its jobs here, which saves starting an interpreter for each. Gives those that it started."""
    started = []

    class Workers:
        def __init__(self, jobs, n_jobs, options):
            self.jobs, self.options = jobs, {**options, "num_threads": 1}

        def poll(self):
            for job in self.jobs:
                started.append((job.config, job.env, job.seed))
                run_job(job, **self.options)
            return dict.fromkeys(self.jobs, "")

        def close(self):
            pass

    with patch("sb3_dtqn.study.compare.LocalWorkers", Workers):
        yield started
