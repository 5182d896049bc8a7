"""Collectives across `jax.distributed` processes. Every process must make the same calls."""

from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

# The maximum byte count that a process sends per collective. Each device allocates one block of
# this size for each process.
MAX_BLOCK_BYTES = 2**24


def is_primary_process() -> bool:
    """Return whether this is process 0, which writes the files and prints the results."""
    return jax.process_index() == 0


def all_gather_bytes(message: bytes) -> list[bytes]:
    """Return the `message` of every process, ordered by process index."""
    if jax.process_count() == 1:
        return [message]
    # Lengths are sent as bytes, because JAX disables 64-bit integers by default.
    lengths = list(map(int.from_bytes, _gather_blocks(len(message).to_bytes(8), 8)))
    # Round up to a power of two, to limit recompilation.
    block_size = min(1 << max(lengths).bit_length(), MAX_BLOCK_BYTES)
    buffers = [bytearray() for _ in lengths]
    for start in range(0, max(lengths), block_size):
        blocks = _gather_blocks(message[start : start + block_size], block_size)
        for buffer, block, length in zip(buffers, blocks, lengths, strict=True):
            buffer += block[: max(length - start, 0)]
    return list(map(bytes, buffers))


def broadcast_file(path: Path) -> None:
    """Copy the file at `path` on process 0 to `path` on every other process, block by block."""
    with path.open("rb" if is_primary_process() else "wb") as file:
        while block := all_gather_bytes(
            file.read(MAX_BLOCK_BYTES) if is_primary_process() else b""
        )[0]:
            if not is_primary_process():
                file.write(block)


def _gather_blocks(block: bytes, block_size: int) -> list[bytes]:
    padded_block = np.frombuffer(block.ljust(block_size, b"\0"), np.uint8)
    return [row.tobytes() for row in multihost_utils.process_allgather(padded_block)]
