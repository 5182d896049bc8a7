"""Perturbation masks from EPGD (Wu et al., arXiv 1906.03333). True marks a perturbable pixel."""

import numpy as np
from jaxtyping import Bool


def border(size: tuple[int, int], frame: int) -> Bool[np.ndarray, "h w"]:
    """Build a mask that excludes a border of `frame` pixels from an image of `size`.

    Returns:
        A boolean array of shape `size` (height, width), False on the border.

    Example:
        >>> print(ja.masks.border((3, 4), frame=1).astype(int))
        [[0 0 0 0]
         [0 1 1 0]
         [0 0 0 0]]
    """
    row_mask, column_mask = (
        (frame <= np.arange(length)) & (np.arange(length) < length - frame) for length in size
    )
    return np.outer(row_mask, column_mask)


def grid(size: tuple[int, int], square: int = 7, gap: int = 7) -> Bool[np.ndarray, "h w"]:
    """Build a mask of squares with a side of `square` pixels, separated by `gap` pixels.

    Returns:
        A boolean array of shape `size` (height, width), True in the squares.

    Example:
        >>> print(ja.masks.grid((3, 5), square=2, gap=1).astype(int))
        [[1 1 0 1 1]
         [1 1 0 1 1]
         [0 0 0 0 0]]
    """
    row_mask, column_mask = (np.arange(length) % (square + gap) < square for length in size)
    return np.outer(row_mask, column_mask)
