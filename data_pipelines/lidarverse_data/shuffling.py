"""A host's share of endless shuffled batches, read ahead through Grain."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import grain

_THREADS = 8


def shuffled_rows(source: Any, batch: int, rows: Sequence[int], seed: int, first: int) -> Iterator[list[Any]]:
    """These rows of each batch, from the `first` on. The batches do not depend on how hosts share their rows."""
    passes = grain.MapDataset.source(source).shuffle(seed).repeat()

    def item(number: int) -> Any:
        step, row = divmod(number, len(rows))
        return passes[step * batch + rows[row]]

    own = grain.MapDataset.range(first * len(rows), sys.maxsize // (2 * batch)).map(item)
    ahead = grain.ReadOptions(num_threads=_THREADS, prefetch_buffer_size=max(2 * len(rows), _THREADS))
    return iter(own.to_iter_dataset(ahead).batch(len(rows), batch_fn=list))
