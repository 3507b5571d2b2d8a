"""Which keys a query sees: rows slide inward at the top and bottom, and columns wrap."""

import numpy as np


def first_key_row(query_row: np.ndarray, rows: int, window_rows: int) -> np.ndarray:
    return np.clip(query_row - window_rows // 2, 0, rows - window_rows)


def tile_rows(rows: int, window_rows: int, tile: int, span: int) -> tuple[np.ndarray, np.ndarray]:
    """For bands of `tile` query rows that each read `span` key rows: the first key row of each, and who sees whom.

    Returns arrays of shape (bands,) and (bands, tile, span). Query rows past the grid act as its last row.
    """
    first = first_key_row(np.arange(-(-rows // tile) * tile), rows, window_rows).reshape(-1, tile)
    start = np.minimum(first[:, 0], rows - span)
    offset = (start[:, None] + np.arange(span))[:, None, :] - first[:, :, None]
    return start, (offset >= 0) & (offset < window_rows)


def tile_columns(window_columns: int, tile: int, halo: int) -> np.ndarray:
    """Who sees whom, of shape (tile, tile + 2 halo), among a tile's columns and those `halo` further each way."""
    return np.abs(np.arange(-halo, tile + halo) - np.arange(tile)[:, None]) <= window_columns // 2
