"""Save and restore the state of unfinished training, in one safetensors file."""

import time
from collections import defaultdict
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from edge_rgbd.errors import InputError
from edge_rgbd.files import read_bytes, write_atomically
from edge_rgbd.torch_support.processes import SINGLE_PROCESS, ProcessGroup

FILE_NAME = "checkpoint.safetensors"
# After a save, training continues for at least this many times the save's duration before the next one. On a GPU an
# epoch can take less time than saving it, so some epochs are not saved.
_WORK_PER_SAVE = 10


def to_safetensors(tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """Serialise tensors from any device and memory layout as the bytes of a safetensors file."""
    return safetensors.torch.save({name: x.detach().cpu().contiguous() for name, x in tensors.items()}, metadata)


class Checkpoint:
    """The checkpoint file in a run's directory. In distributed training, only rank 0 reads and writes it.

    `plan` is a hash of the data and the settings. Training resumes only from a checkpoint with the same hash.
    """

    def __init__(self, directory: Path, plan: str, processes: ProcessGroup = SINGLE_PROCESS) -> None:
        self.path, self.plan, self._processes = directory / FILE_NAME, plan, processes
        self._next_save = 0.0

    def is_of_another_plan(self) -> bool:
        """Return whether there is a checkpoint that was made with other data or settings, or that cannot be read."""
        try:
            return self.path.exists() and self._read_metadata().get("plan") != self.plan
        except InputError:
            return True

    def can_resume(self) -> bool:
        """Return whether there is a checkpoint that was made with the same data and settings."""
        return self.path.exists() and not self.is_of_another_plan()

    def save(self, module: nn.Module, optimizer: torch.optim.Optimizer, *, epochs_done: int) -> None:
        """Write the weights, the optimiser's state and the epoch count, unless the last save was too recent."""
        if not self._processes.is_rank_zero or (started := time.monotonic()) < self._next_save:
            return
        tensors = {f"weights/{name}": tensor for name, tensor in module.state_dict().items()}
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{index}/{name}": tensor for name, tensor in state.items()}
        write_atomically(self.path, to_safetensors(tensors, {"plan": self.plan, "epochs": str(epochs_done)}))
        self._next_save = time.monotonic() + _WORK_PER_SAVE * (time.monotonic() - started)

    def discard(self) -> None:
        """Delete the checkpoint file, if there is one."""
        if self._processes.is_rank_zero:
            self.path.unlink(missing_ok=True)

    def restore_weights(self, module: nn.Module) -> int:
        """Load the saved weights into `module`, and return the number of finished epochs. Without a file, return 0."""
        if done := self._processes.run_on_rank_zero(
            lambda: int(self._read_metadata()["epochs"]) if self.path.exists() else 0
        ):
            module.load_state_dict(self._read_tensors("weights/"))
        return done

    def restore_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Load the saved state, such as the moment estimates, into an optimiser of the same parameters."""
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        states: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in self._read_tensors("optimizer/").items():
            index, name = key.split("/")
            # A fused optimiser ignores strides, so each moment must have the same memory layout as its parameter.
            like = torch.empty_like(parameters[int(index)]) if tensor.ndim else torch.empty(())
            states[int(index)][name] = like.copy_(tensor)
        optimizer.load_state_dict(optimizer.state_dict() | {"state": states})

    def _read_metadata(self) -> dict[str, str]:
        try:
            with safetensors.safe_open(self.path, "pt") as file:
                return file.metadata() or {}
        except safetensors.SafetensorError as error:
            raise InputError(f"{self.path}: damaged ({error})") from error

    def _read_tensors(self, prefix: str) -> dict[str, Tensor]:
        """Return the saved tensors whose names start with `prefix`, on every process and with the prefix removed."""
        stored = safetensors.torch.load(
            self._processes.run_on_rank_zero(lambda: read_bytes(self.path, "a file of tensors"))
        )
        return {name.removeprefix(prefix): x for name, x in stored.items() if name.startswith(prefix)}
