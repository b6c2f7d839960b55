"""Running jobs: small files side by side, large ones alone, and on past any that fail."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import as_completed
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from patchpca.files import formats
from patchpca.files.denoised import Denoised, DenoiseOptions
from patchpca.files.document import ReadOptions
from patchpca.files.planning import Job
from patchpca.files.threads import worker_pool

_SMALL_BYTES = 2**25


class Outcome(NamedTuple):
    job: Job
    sigma: float = 0.0
    error: Exception | None = None


@dataclass(frozen=True)
class Batch:
    read_options: ReadOptions
    denoise_options: DenoiseOptions
    overwrite: bool = False
    check_scratch: Callable[[Path], None] | None = None  # sees a job's scratch folder first

    def run(self, jobs: Sequence[Job]) -> Generator[Outcome, None, None]:
        """Yield each job's outcome as it ends. Closing this waits for files under way."""
        small = list(filter(_is_small, jobs))
        if len(small) > 1:
            with worker_pool(len(small)) as pool:
                for future in as_completed([pool.submit(self._attempt, job) for job in small]):
                    yield future.result()
            jobs = sorted(set(jobs) - set(small))
        yield from map(self._attempt, jobs)

    def _attempt(self, job: Job) -> Outcome:
        try:
            return Outcome(job, self._denoise(job))
        except Exception as error:  # a decoder may raise anything on a damaged file
            # Its traceback and causes would keep the file's pixels in memory.
            error.__cause__ = error.__context__ = None
            return Outcome(job, error=error.with_traceback(None))

    def _denoise(self, job: Job) -> float:
        if job.format == "folder":
            raise PermissionError("there is no permission to look inside it")
        # In this order, the input is closed before an output of the same name replaces it.
        with (
            formats.destination(job.target, job.format, self.overwrite) as partial,
            formats.opened(job.source, self.read_options) as noisy,
        ):
            if self.check_scratch:
                self.check_scratch(partial.parent)
            denoised = Denoised(noisy, self.denoise_options)
            formats.write(partial, denoised.document, job.format)
        return denoised.sigma


def _is_small(job: Job) -> bool:
    with suppress(OSError):
        return job.source.is_file() and job.source.stat().st_size < _SMALL_BYTES
    return False
