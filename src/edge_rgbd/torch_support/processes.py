"""Coordinate the processes that `torchrun` starts. Without `torchrun`, the same code runs as a group of one."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from edge_rgbd.console import torchrun_rank
from edge_rgbd.errors import GateError, InputError, UnavailableError

T = TypeVar("T")

# The timeout is long because the other processes wait while rank 0 calibrates, or while one finishes a long attack.
_COLLECTIVE_TIMEOUT = timedelta(days=1)


@dataclass(frozen=True)
class ProcessGroup:
    """This process's rank among the processes that share a job.

    Only rank 0 reads and writes the output directory, so the machines need no shared disk.

    Attributes:
        rank: This process's number, from 0.
        size: The number of processes.
        is_distributed: Whether `torchrun` started the processes. It may have started just one.
    """

    rank: int = 0
    size: int = 1
    is_distributed: bool = False

    @classmethod
    def join(cls, device: torch.device) -> "ProcessGroup":
        """Initialise `torch.distributed` and return the group, or return a group of one outside `torchrun`."""
        if torchrun_rank() is None:
            return cls()
        if not distributed.is_initialized():
            # NCCL needs a separate GPU for each process. Otherwise Gloo is used.
            has_own_gpu = device.type == "cuda" and int(os.environ["LOCAL_WORLD_SIZE"]) <= torch.cuda.device_count()
            distributed.init_process_group("cpu:gloo,cuda:nccl" if has_own_gpu else "gloo", timeout=_COLLECTIVE_TIMEOUT)
            atexit.register(distributed.destroy_process_group)
        return cls(distributed.get_rank(), distributed.get_world_size(), is_distributed=True)

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is the process that reads and writes the output directory."""
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        """Return the `value` of every process, in order of rank. All processes must call this."""
        values = [value] * self.size
        if self.is_distributed:
            distributed.all_gather_object(values, value)
        return values

    def run_on_rank_zero(self, work: Callable[[], T]) -> T:
        """Call `work` on rank 0 only, and return its result on every process. All processes must call this.

        If `work` raises an `OSError` or one of this package's errors, every process raises it.
        """
        if not self.is_distributed:
            return work()
        outcome: list[Any] = [None, None]
        if self.is_rank_zero:
            try:
                outcome[0] = work()
            except (GateError, InputError, UnavailableError, OSError) as error:
                outcome[1] = error
        distributed.broadcast_object_list(outcome)
        if outcome[1]:
            raise outcome[1]
        return outcome[0]

    def check_agreement(self, key: str) -> None:
        """Raise `InputError` unless all processes pass the same `key`, which identifies their data and options."""
        if len(set(self.all_gather(key))) > 1:
            raise InputError("the processes see different files or options; give every machine the same")


SINGLE_PROCESS = ProcessGroup()
