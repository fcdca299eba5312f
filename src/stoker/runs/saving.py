"""Writing checkpoints from every rank, while training goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NoReturn, Protocol

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from stoker import files
from stoker.errors import StokerError
from stoker.runs.checkpoints import Checkpoints, cause_of, write_state

Tensors = dict[str, Tensor]


class Ranks(Protocol):
    """What saving needs of `distributed.world.World`."""

    rank: int
    size: int
    is_rank0: bool

    def new_host_group(self) -> Any: ...

    def fail(self, error: StokerError) -> NoReturn: ...


class Saver:
    def __init__(
        self,
        checkpoints: Checkpoints,
        keep: int,
        world: Ranks,
        local_tensors: Callable[[Tensors], Tensors],
    ) -> None:
        """`local_tensors` picks the tensors, or shards of them, that this rank writes."""
        self.checkpoints, self.keep, self.world = checkpoints, keep, world
        self.local_tensors = local_tensors
        self._group = world.new_host_group()
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._writing: Future[None] | None = None

    def save(
        self,
        tensors: Tensors,
        state: dict[str, Any],
        on_saved: Callable[[], None],
        in_background: bool,
    ) -> None:
        """A background save blocks only while this rank's shard is copied to host memory."""
        self.wait()
        tensors = self.local_tensors(tensors)
        if in_background:
            tensors = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
            self._writing = self._thread.submit(self._write_and_prune, tensors, state, on_saved)
        else:
            self._write_and_prune(tensors, state, on_saved)

    @property
    def has_failed(self) -> bool:
        """Whether `wait` would raise. Ranks agree on it first, so that they raise together."""
        writing = self._writing
        return writing is not None and writing.done() and writing.exception() is not None

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def close(self) -> None:
        """Ends the thread, once any save under way is done."""
        self._thread.shutdown(wait=False)

    def _write_and_prune(
        self, tensors: Tensors, state: dict[str, Any], on_saved: Callable[[], None]
    ) -> None:
        self.write(self.checkpoints.path_of(state["step"]), tensors, state)
        if self.world.is_rank0:
            self.checkpoints.prune(self.keep, state["step"])
            on_saved()

    def write(self, path: Path, tensors: Tensors, state: dict[str, Any]) -> None:
        if not self.world.is_rank0:
            self._write_local_shard(tensors, files.partial_path(path))
            return
        with files.building_folder(path) as folder:
            checksums = self._write_local_shard(tensors, folder)
            checksums[".metadata"] = files.checksum(folder / ".metadata")
            write_state(folder, state, checksums)

    def _write_local_shard(self, tensors: Tensors, folder: Path) -> dict[str, int]:
        """Every rank calls it. Returns the checksums of all ranks' files."""
        single_process = self.world.size == 1
        if not single_process:
            dist.barrier(self._group)  # Rank 0 has cleared what a crash left in the folder.
        try:
            # Copying ahead would touch CUDA from this thread, and so open GPU 0 on every rank.
            writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
            dcp.save(
                tensors, storage_writer=writer, process_group=self._group, no_dist=single_process
            )
        except dcp.CheckpointException as error:
            self.world.fail(
                StokerError(
                    "A checkpoint could not be saved in {folder}: {error}. Earlier ones are "
                    "intact. Check the disk, then run the command again.",
                    folder=folder.parent,
                    error=cause_of(error),
                )
            )
        written = folder.glob(f"__{self.world.rank}_*")
        local_checksums = {file.name: files.checksum(file) for file in written}
        checksums_by_rank: list[Any] = [local_checksums] * self.world.size
        if not single_process:
            dist.all_gather_object(checksums_by_rank, local_checksums, self._group)
        return {name: checksum for part in checksums_by_rank for name, checksum in part.items()}
