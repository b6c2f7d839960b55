"""Sharing the cores among pieces of work whose decoding and encoding each use only one."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

_MOST_WORKERS = 4  # each holds an image or a few chunks in memory


@contextmanager
def worker_pool(pieces: int) -> Iterator[ThreadPoolExecutor]:
    """Workers that divide torch's threads among them. None is still running after the block."""
    import torch

    threads = torch.get_num_threads()
    workers = max(1, min(threads, pieces, _MOST_WORKERS))
    share = -(-threads // workers)
    pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(share,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
