"""Give PyTorch only as many threads as there are cores that other processes leave free.

PyTorch's threads wait for each other many times in each layer. If one of them shares its core with a busy process, all
the others wait for its turn, and a step takes many times as long as it would with one thread fewer.
"""

import os
import time

import torch

from edge_rgbd.hardware import busy_core_seconds, core_count

# The load is averaged over at least this long.
_INTERVAL_S = 1.0


def _measure_usage() -> tuple[float, float]:
    """Return the monotonic time, and the CPU time that other processes have used on this one's cores, in seconds."""
    return time.monotonic(), busy_core_seconds() - time.process_time()


class _ThreadCount:
    """Remembers the last measurement, and the number of threads that the program itself had chosen."""

    def __init__(self) -> None:
        self._time_s, self._others_s = _measure_usage()
        self._max_count = self._current = torch.get_num_threads()

    def adjust(self) -> None:
        """Set PyTorch's number of threads, for the whole process, unless `OMP_NUM_THREADS` fixes it.

        Call this before each batch. It takes a microsecond, except once a second.
        """
        if "OMP_NUM_THREADS" in os.environ or time.monotonic() < self._time_s + _INTERVAL_S:
            return
        if (chosen := torch.get_num_threads()) != self._current:
            self._max_count = chosen
        time_s, others_s = _measure_usage()
        busy_cores = max(others_s - self._others_s, 0) / (time_s - self._time_s)
        self._time_s, self._others_s = time_s, others_s
        self._current = min(max(round(core_count() - busy_cores), 1), self._max_count)
        if self._current != chosen:
            torch.set_num_threads(self._current)


use_free_cores = _ThreadCount().adjust
