"""The clocks that time a run."""

import threading
import time
from collections.abc import Callable

from sb3_dtqn.envs.worker import Worker

_BEAT, _LONGEST_SILENCE = 0.25, 2.0  # seconds


class AwakeClock:
    """Wall time, less the time for which the process was suspended, as by Ctrl-Z or a closed lid.

    A background thread reads the clock several times a second. A long gap between readings, in which no CPU time was
    spent, can only be a suspension.
    """

    def __init__(self) -> None:
        self.lock, self.beating = threading.Lock(), threading.Thread()
        self.wall, self.cpu, self.asleep = time.perf_counter(), time.process_time(), 0.0

    def __call__(self) -> float:
        with self.lock:
            wall, cpu = time.perf_counter(), time.process_time()
            if (silence := wall - self.wall - (cpu - self.cpu)) > _LONGEST_SILENCE:
                self.asleep += silence
            self.wall, self.cpu = wall, cpu
            if not self.beating.is_alive():
                self.beating = threading.Thread(target=self._beat, daemon=True)
                self.beating.start()
            return wall - self.asleep

    def _beat(self) -> None:
        while True:
            time.sleep(_BEAT)
            self()


def _cpu_time() -> float:
    return time.process_time() + Worker.cpu_seconds


CLOCKS: dict[str, Callable[[], float]] = {"wall": AwakeClock(), "cpu": _cpu_time}
