"""Process rows in chunks, and store each result so that an interrupted run can resume."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import Int

from jaxadv import hosts
from jaxadv.storage.run_directory import CHUNK_DIRECTORY, RunDirectory

RowIndices = Int[np.ndarray, " rows"]
ResultT = TypeVar("ResultT")


def iter_chunk_results(
    directory: RunDirectory,
    filename_template: str,
    pending_indices: RowIndices,
    chunk_size: int,
    compute_chunk: Callable[[RowIndices], bytes],
    parse_chunk: Callable[[Path, bytes, RowIndices], tuple[RowIndices, ResultT] | None],
) -> Iterator[tuple[ResultT, bool]]:
    """Yield chunk results that cover `pending_indices`, loading those that are already stored.

    With several hosts, each computes one chunk at a time, and every host receives every result.
    Each result is paired with a flag that is True if it was computed concurrently with the
    previous result.

    Args:
        directory: The run directory that stores the chunk files.
        filename_template: A format string that maps a chunk index to a file name.
        pending_indices: The row indices to process.
        chunk_size: The maximum number of rows per chunk.
        compute_chunk: Maps row indices to the serialized result for those rows.
        parse_chunk: Maps a file's path, its content and the pending indices to the chunk's row
            indices and result. It returns None for a corrupt file, such as one truncated by a
            power failure; that chunk is recomputed.
    """
    chunk_index = 0
    while len(pending_indices):
        path = directory.path / CHUNK_DIRECTORY / filename_template.format(chunk_index)
        stored = hosts.all_gather_bytes(
            path.read_bytes() if hosts.is_primary_process() and path.exists() else b""
        )[0]
        if is_cached := bool(stored and parse_chunk(path, stored, pending_indices)):
            contents = [stored]
        else:
            shard_size = min(chunk_size, -(-len(pending_indices) // jax.process_count()))
            row_indices = pending_indices[jax.process_index() * shard_size :][:shard_size]
            contents = hosts.all_gather_bytes(
                compute_chunk(row_indices) if len(row_indices) else b""
            )
        for index, content in enumerate(filter(None, contents)):
            path = path.with_name(filename_template.format(chunk_index))
            if not (is_cached and hosts.is_primary_process()):
                with directory.write_file(f"{CHUNK_DIRECTORY}/{path.name}") as temporary_path:
                    temporary_path.write_bytes(content)
            row_indices, result = parse_chunk(path, content, pending_indices)  # type: ignore[misc]
            pending_indices = np.setdiff1d(pending_indices, row_indices, assume_unique=True)
            chunk_index += 1
            yield result, index > 0
