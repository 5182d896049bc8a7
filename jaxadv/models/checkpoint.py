"""Orbax checkpoints with a format version and a checksum. No other module imports Orbax."""

import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jaxadv.errors import InputError
from jaxadv.fingerprint import hash_arrays

FORMAT_VERSION = 1
# Orbax's metadata file. `read_metadata` parses it to identify a run without loading its arrays.
METADATA_FILE = "_CHECKPOINT_METADATA"


def is_checkpoint(path: Path) -> bool:
    """Return whether `path` is an Orbax checkpoint."""
    return (path / METADATA_FILE).is_file()


def save_checkpoint(path: Path, arrays: PyTree, metadata: dict[str, Any]) -> None:
    """Write `arrays` and `metadata` to `path` atomically. Raise InputError if `path` exists."""
    import orbax.checkpoint.experimental.v1 as ocp  # lazy import: it takes about 1 s

    if path.exists():
        raise InputError(
            f"The checkpoint path {path} already exists; move it, or choose another output "
            "directory."
        )
    arrays = jax.tree.map(np.asarray, arrays)
    header = {"format_version": FORMAT_VERSION, "sha256": hash_arrays(arrays)}
    try:
        ocp.save(path.resolve(), arrays, custom_metadata={**header, **metadata})
    except Exception as error:  # the exception type for a full disk varies
        raise OSError(f"Could not write {path}: {str(error)[:200]}") from error


def read_metadata(path: Path) -> dict[str, Any]:
    """Return the metadata that `save_checkpoint` stored at `path`, without loading the arrays."""
    try:
        metadata = json.loads((path / METADATA_FILE).read_bytes())["custom_metadata"]
        version = metadata["format_version"]
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
        problem = "is missing" if isinstance(error, OSError) else f"is invalid: {error!r}"
        raise InputError(
            f"{path} is not a jaxadv checkpoint ({METADATA_FILE} {problem}); pass a directory "
            "written by `jaxadv train`."
        ) from None
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path} has format_version={version}, expected {FORMAT_VERSION}; "
            "upgrade jaxadv to load it."
        )
    return metadata


def load_checkpoint(path: Path) -> tuple[PyTree, dict[str, Any]]:
    """Return the arrays and metadata of the checkpoint at `path`, after verifying its checksum."""
    import orbax.checkpoint.experimental.v1 as ocp

    metadata = read_metadata(path)
    remedy = "restore it from a backup, or delete it."
    try:
        arrays = ocp.load(path.resolve())
    except Exception as error:  # Orbax and TensorStore raise many exception types
        raise InputError(
            f"The checkpoint {path} is corrupt (Orbax raised {type(error).__name__}); {remedy}"
        ) from error
    if (checksum := hash_arrays(arrays)) != metadata["sha256"]:
        raise InputError(
            f"The checkpoint {path} is corrupt (sha256 is {checksum}, expected "
            f"{metadata['sha256']}); {remedy}"
        )
    return arrays, metadata
