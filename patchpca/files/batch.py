"""Running jobs: small files side by side, large ones alone, and on past any that fail."""

import signal
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from patchpca.files import formats, saving, video
from patchpca.files.comparison import Comparison
from patchpca.files.denoised import Denoised, DenoiseOptions
from patchpca.files.document import ReadOptions
from patchpca.files.formats import gzipped
from patchpca.files.noise_map import NoiseMap
from patchpca.files.planning import Job
from patchpca.files.threads import worker_pool

_SMALL_BYTES = 2**25


class Outcome(NamedTuple):
    job: Job
    sigma: float = 0.0
    summary: str = ""  # how the file was read
    comparison: Comparison | None = None
    removed_little: bool = False
    noise_map: NoiseMap | None = None
    error: Exception | None = None
    trace: str = ""  # the error's traceback


@dataclass(frozen=True)
class Batch:
    read_options: ReadOptions
    denoise_options: DenoiseOptions
    overwrite: bool = False
    check_scratch: Callable[[Path], None] | None = None  # sees a job's scratch folder first
    compared: Job | None = None  # the job whose outcome gets a comparison
    advance: Callable[[float | None], None] = lambda share: None  # told how far a video has got
    output_quality: int | None = None
    crf: int | None = None
    maps_noise: bool = False

    def run(self, jobs: Sequence[Job], report: Callable[[Outcome], None]) -> None:
        """Call `report` as each job ends, one call at a time.

        An interrupt waits for the small files under way, and every finished output is reported.
        """
        lock = threading.Lock()

        def attempt(job: Job) -> None:
            with ExitStack() as until_reported:
                outcome = self._attempt(job, until_reported)
                with lock:
                    report(outcome)

        small = list(filter(_is_small, jobs))
        if len(small) > 1:
            with worker_pool(len(small)) as pool:
                list(pool.map(attempt, small))
            jobs = sorted(set(jobs) - set(small), key=lambda job: job.source)
        for job in jobs:
            attempt(job)

    def _attempt(self, job: Job, until_reported: ExitStack) -> Outcome:
        try:
            denoise = self._denoise_video if video.is_video(job.source) else self._denoise
            return denoise(job, until_reported)
        except Exception as error:  # a decoder may raise anything on a damaged file
            trace = traceback.format_exc()
            # Its traceback and causes would keep the file's pixels in memory.
            error.__cause__ = error.__context__ = None
            return Outcome(job, error=error.with_traceback(None), trace=trace)

    def _denoise(self, job: Job, until_reported: ExitStack) -> Outcome:
        # The input is closed before an output of the same name replaces it.
        with ExitStack() as output, formats.opened(job.source, self.read_options) as noisy:
            format = job.format or noisy.format
            noisy = noisy.for_format(format)
            noisy = replace(noisy, metadata=replace(noisy.metadata, quality=self.output_quality))
            _check_nothing_lost(job, noisy.left_out(format))
            destination = saving.destination(job.target, format, self.overwrite, job.source)
            partial = output.enter_context(destination)
            if self.check_scratch:
                self.check_scratch(partial.parent)
            if self.maps_noise:  # the map is held whole, even that of a Zarr store
                self.read_options.check_size((noisy.planes, *noisy.full_size[0].shape[-3:]))
            denoised = Denoised(noisy, self.denoise_options, job == self.compared, self.maps_noise)
            saving.write(partial, denoised.document, format, self.read_options)
            found = denoised.comparison, denoised.removed_little, denoised.noise_map
            until_reported.enter_context(_interrupts_delayed())
        return Outcome(job, denoised.sigma, noisy.summary(format), *found)

    def _denoise_video(self, job: Job, until_reported: ExitStack) -> Outcome:
        from patchpca.files.video.transcoding import DenoisedVideo

        denoised = DenoisedVideo(
            job.source, job.format, self.read_options, self.denoise_options, self.crf
        )
        with ExitStack() as output, closing(denoised):
            partial, source = job.target, None if job.source == video.PIPE else job.source
            if job.target != video.PIPE:
                if _replaces_input(job):  # so that a refusal need not wait for all the work
                    _check_nothing_lost(job, denoised.rehearse())
                destination = saving.destination(job.target, "video", self.overwrite, source)
                partial = output.enter_context(destination)
            denoised.write(partial, self.advance, compare=job == self.compared)
            _check_nothing_lost(job, denoised.left_out)
            until_reported.enter_context(_interrupts_delayed())
        return Outcome(
            job, denoised.sigma, denoised.summary, denoised.comparison, denoised.removed_little
        )


def _replaces_input(job: Job) -> bool:
    return video.PIPE not in job[:2] and job.target.exists() and job.target.samefile(job.source)


def _check_nothing_lost(job: Job, left_out: str) -> None:
    if left_out and _replaces_input(job):
        raise ValueError(f"replacing it would lose its {left_out}; write a new file")


def _is_small(job: Job) -> bool:
    """A small video, or a small gzipped volume, can still fill the memory."""
    with suppress(OSError):
        is_packed = video.is_video(job.source) or gzipped.is_named(job.source)
        return job.source.is_file() and job.source.stat().st_size < _SMALL_BYTES and not is_packed
    return False


@contextmanager
def _interrupts_delayed() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # only that one is interrupted
        yield
        return
    caught: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: caught.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if caught:
            signal.raise_signal(caught[0])
