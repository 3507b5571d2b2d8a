"""A host's share of endless shuffled batches, read ahead through Grain."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grain

_THREADS = 8


def shuffled_rows(
    sources: Sequence[tuple[Any, float]],
    batch: int,
    rows: Sequence[int],
    seed: int,
    first: int,
    join: Callable[[Sequence[Any]], Any] = list,
) -> Iterator[Any]:
    """These rows of each batch, from the `first` on. The batches do not depend on how hosts share their rows.

    Each source has a length and items, and gives a share of the rows by its weight, whatever its length.
    A batch's rows are joined ahead too.
    """
    each = [grain.MapDataset.source(source).shuffle(seed).repeat() for source, _ in sources]
    passes = grain.MapDataset.mix(each, [weight for _, weight in sources]) if len(each) > 1 else each[0]

    def item(number: int) -> Any:
        step, row = divmod(number, len(rows))
        return passes[step * batch + rows[row]]

    own = grain.MapDataset.range(first * len(rows), sys.maxsize // (2 * batch)).map(item)
    ahead = grain.ReadOptions(num_threads=_THREADS, prefetch_buffer_size=max(2 * len(rows), _THREADS))
    joined = own.to_iter_dataset(ahead).batch(len(rows), batch_fn=join)
    return iter(grain.experimental.ThreadPrefetchIterDataset(joined, prefetch_buffer_size=1))
