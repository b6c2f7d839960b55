"""Pairing each input with its output, before anything is written."""

import os
import unicodedata
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from patchpca.files import video
from patchpca.files.finding import is_folder, walk
from patchpca.files.formats import (
    EXTENSIONS,
    content_format,
    format_of,
    gzipped,
    is_picture,
    is_zarr,
    output_format,
)


class Job(NamedTuple):
    source: Path
    target: Path
    format: str | None = None  # of the target; None for the format of what the source holds


class Plan(NamedTuple):
    jobs: list[Job]
    passed_over: list[Path]
    companions: tuple[Job, ...] = ()  # the metadata of OME-TIFF sets, which is copied
    skipped: tuple[Job, ...] = ()  # since their outputs exist

    def without_existing(self) -> "Plan":
        skipped = tuple(j for j in self.jobs if j.target != video.PIPE and j.target.exists())
        done = set(skipped)
        return self._replace(jobs=[job for job in self.jobs if job not in done], skipped=skipped)


def sidecars(job: Job) -> list[Job]:
    """The XMP files in which editors keep a photo's ratings and edits, and their new places."""
    found: dict[Path, Job] = {}
    # darktable adds to the whole name, and Adobe's programs replace the extension.
    for suffix, base in product((".xmp", ".XMP"), ("name", "stem")):
        source, target = (path.parent / (getattr(path, base) + suffix) for path in job[:2])
        if video.PIPE not in job[:2] and source.is_file() and not any(map(source.samefile, found)):
            found[source] = Job(source, target)
    return list(found.values())


def plan(inputs: Sequence[Path], destination: str | Path, extension: str | None = None) -> Plan:
    """One image goes to a file that `destination` names. Otherwise that is a folder.

    There the pictures, or the videos, get the format of `extension` if it is given.
    """
    output = Path(destination)
    example = None if extension is None else _example(extension, output)
    for path in inputs:
        if not (path == video.PIPE or path.exists()):
            raise FileNotFoundError(f"there is no file or folder named '{path}'")
    single = len(inputs) == 1 and not is_folder(inputs[0])
    if video.PIPE in (*inputs, output):
        if not (single and video.is_video(inputs[0]) and video.container_for(output)):
            raise ValueError("with '-', the input and the output must each be one video or '-'")
        return Plan([Job(inputs[0], output, video.container_for(output))], [])
    # A slash at the end says that it is a folder, which a Zarr store is as well.
    slash = str(destination).endswith(("/", os.sep)) and format_of(output) != "Zarr"
    names_image = bool(_kind_named(output)) and not slash
    if single and (names_image or (output.suffix and not (slash or example or output.is_dir()))):
        # An extension such as .rec or .3gp names no format, so the input's own is kept.
        is_alike = output.name == inputs[0].name or (
            not names_image and output.suffix.lower() == inputs[0].suffix.lower() != ".gz"
        )
        format = None if is_alike else _format_for(inputs[0], output)
        result = Plan([Job(inputs[0], output, format)], [])
    elif output.is_file() or (names_image and not is_folder(output)):
        raise ValueError(f"'{output}' names one file, where a folder is needed")
    else:
        result = _into_folder(inputs, output)
        result = result._replace(jobs=_converted(result.jobs, example)) if example else result
    following = dict.fromkeys(sidecar for job in result.jobs for sidecar in sidecars(job))
    _check_apart([*result.jobs, *result.companions, *following], output)
    return result


def _kind_named(path: Path) -> str | None:
    return format_of(path) or video.container_for(path)


def _example(extension: str, output: Path) -> Path:
    """A name with this extension, which has to agree with any that `output` has."""
    example = Path(f"example.{extension.removeprefix('.')}")
    if not _kind_named(example):
        raise ValueError(f"--format takes {EXTENSIONS}, {video.EXTENSIONS}, not '{extension}'")
    if _kind_named(output) not in (None, _kind_named(example)) and not is_folder(output):
        raise ValueError(f"'{output}' names another format than --format {extension}")
    return example


def _converted(jobs: list[Job], example: Path) -> list[Job]:
    """`jobs` with the format and the extension of `example`, if they are of its kind."""
    for_videos, converted = bool(video.container_for(example)), []
    for job in jobs:
        if video.is_video(job.source) if for_videos else content_format(job.source):
            bare = job.target.with_suffix("") if gzipped.is_named(job.target) else job.target
            target = bare.with_name(bare.stem + "".join(example.suffixes))
            job = Job(job.source, target, _kind_named(example))
        converted.append(job)
    if not any(job.format for job in converted):
        kind = "video" if for_videos else "picture"
        raise ValueError(f"--format names a {kind} format, and no input is a {kind}")
    return converted


def _format_for(source: Path, output: Path) -> str:
    if not video.is_video(source):
        if video.container_for(output):
            raise ValueError(f"'{output}' names a video, and '{source}' is not one")
        return output_format(output)
    if container := video.container_for(output):
        return container
    raise ValueError(f"'{source}' is a video, so '{output}' must end in one of {video.EXTENSIONS}")


def _into_folder(inputs: Sequence[Path], output: Path) -> Plan:
    targets: dict[Path, Path] = {}
    for path in inputs:
        if is_folder(path):
            # What an earlier run left in a folder inside this one is not input.
            found = walk(path, outside=frozenset([output.resolve()]))
            targets |= {one: output / one.relative_to(path) for one in found if one not in targets}
        else:
            targets.setdefault(path, output / Path(os.path.abspath(path)).name)  # noqa: PTH100
    jobs, passed_over, companions = [], [], []
    for source, target in targets.items():
        # A folder is listed only if it cannot be read, and is to be reported as a failure.
        # A video takes far longer than the pictures beside it, so it has to be named.
        is_named = inputs == [source] or (source in inputs and video.is_video(source))
        if is_picture(source) or source.is_dir() or is_named:
            jobs.append(Job(source, target))
        elif source.name.lower().endswith(".ome") and source.is_file():
            companions.append(Job(source, target))
        else:
            passed_over.append(source)
    if not jobs:
        places = ", ".join(f"'{path}'" for path in inputs)
        hint = "; videos have to be named one by one" * any(map(video.is_video, passed_over))
        raise FileNotFoundError(f"there are no images ({EXTENSIONS}) in {places}{hint}")
    following = {sidecar.source for job in jobs for sidecar in sidecars(job)}
    return Plan(jobs, [path for path in passed_over if path not in following], tuple(companions))


def _check_apart(jobs: list[Job], output: Path) -> None:
    """No output may be another output, another input, or inside or around a Zarr input."""
    real = {path: Path(os.path.realpath(path)) for job in jobs for path in job[:2]}
    sources = {real[job.source]: job.source for job in jobs}
    around_sources = {parent for source in sources for parent in source.parents}
    taken: dict[str, list[Job]] = {}
    for job in jobs:
        target = real[job.target]
        if target in sources and target != real[job.source]:
            raise ValueError(f"'{job.source}' would be written over the input '{sources[target]}'")
        if target in around_sources or any(
            parent in sources and is_zarr(parent) for parent in target.parents
        ):
            raise ValueError(f"the output '{job.target}' is inside an input, or has one inside it")
        alike = taken.setdefault(unicodedata.normalize("NFC", str(target)).casefold(), [])
        for other in alike:
            if real[other.target] == target or _ignores_case(output):
                raise ValueError(
                    f"'{other.source}' and '{job.source}' would both be written to '{job.target}'"
                )
        alike.append(job)


def _ignores_case(folder: Path) -> bool:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.is_dir())
    with TemporaryDirectory(dir=nearest, prefix=".patchpca-") as probe:
        return Path(probe).with_name(Path(probe).name.upper()).exists()
