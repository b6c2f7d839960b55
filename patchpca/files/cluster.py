"""Using a running Dask cluster, whose workers read and write the chunks themselves."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

WAIT_SECONDS = 15


def _is_news(record: logging.LogRecord) -> bool:
    """False for the traceback that a Dask client logs when an interrupt has ended its waiting."""
    return not (record.exc_info and type(record.exc_info[1]).__name__ == "AllExit")


@contextmanager
def connected(address: str, sources: Sequence[Path]) -> Iterator[Callable[[Path], None]]:
    """Send Dask's work to the scheduler at `address`. Yields a check that workers see a path."""
    try:
        from distributed import Client
    except ImportError as error:
        raise ImportError("--cluster needs the dask extra: pip install 'patchpca[dask]'") from error

    logging.getLogger("asyncio").addFilter(_is_news)
    try:
        client = Client(address, timeout=WAIT_SECONDS)
    except OSError as error:
        raise ConnectionError(f"no Dask scheduler answers at '{address}'") from error

    def check_shared(path: Path) -> None:
        # Zarr reads a chunk that it cannot see as zeros, and would write to a disk of its own.
        if not all(client.run(os.path.exists, str(path.resolve())).values()):
            raise FileNotFoundError(f"not every worker of the cluster can see '{path.resolve()}'")

    with client:
        try:
            client.wait_for_workers(1, timeout=WAIT_SECONDS)
        except TimeoutError as error:
            raise ConnectionError(f"the cluster at '{address}' has no workers") from error
        if not all(client.run(lambda: bool(find_spec("patchpca") and find_spec("zarr"))).values()):
            raise ImportError("not every worker of the cluster has patchpca[dask] installed")
        for source in sources:
            check_shared(source)
        yield check_shared
