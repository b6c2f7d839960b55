"""Writing Zarr chunks so that none is written after a failure or an interrupt.

A late chunk would make anew the folder that the unfinished output was removed with.
"""

import asyncio
import math
import threading
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import dask.array as da
from dask.base import get_scheduler
from zarr.core.sync import sync

from patchpca.files.memory import return_free_memory
from patchpca.files.threads import worker_pool

_BYTES_AT_ONCE = 2**25  # of chunks under way, whose work takes many times as much

# In each process that writes, by a target's token: the writes under way, and whether it was closed.
_under_way: Counter[str] = Counter()
_closed: set[str] = set()
_changed = threading.Condition()
_one_waiter = threading.Lock()


@contextmanager
def settling() -> Iterator[None]:
    """Zarr raises for the first chunk that fails, and goes on with the others in the background."""
    try:
        yield
    except BaseException:
        with _one_waiter:  # or two would wait for each other
            sync(_others_done())
        raise


async def _others_done() -> None:
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)


@dataclass
class _Target:
    array: Any
    token: str

    def __setitem__(self, place: Any, values: Any) -> None:
        with _changed:
            if self.token in _closed:
                return
            _under_way[self.token] += 1
        try:
            with settling():
                self.array[place] = values
            if values.nbytes > _BYTES_AT_ONCE // 4:
                return_free_memory()
        finally:
            with _changed:
                _under_way[self.token] -= 1
                _changed.notify_all()


def _close(token: str) -> None:
    with _changed:
        _closed.add(token)
        _changed.wait_for(lambda: not _under_way[token])


def store(source: da.Array, array: Any) -> None:
    """Compute `source` into the Zarr `array`, on a cluster if one is connected."""
    target: Any = _Target(array, uuid.uuid4().hex)
    scheduler: Any = get_scheduler()
    fitting = _BYTES_AT_ONCE // int(math.prod(source.chunksize) * source.itemsize)
    with worker_pool(min(source.npartitions, fitting)) as pool:  # it waits for its tasks to end
        try:
            da.store(source, target, lock=False, scheduler=scheduler or pool)
        except BaseException:
            if client := getattr(scheduler, "__self__", None):
                with suppress(OSError):  # a cluster that is gone writes nothing
                    client.run(_close, target.token, on_error="ignore")
            raise
