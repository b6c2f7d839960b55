"""`patchpca denoise`."""

import math
import re
import sys
import warnings
from contextlib import ExitStack
from enum import StrEnum
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from patchpca.cli.console import Traceback, complain, reason, say
from patchpca.cli.parsing import PICTURES, check_output
from patchpca.files.document import MAX_MEGAPIXELS

if TYPE_CHECKING:
    from patchpca.files.planning import Job, Plan


class Quality(StrEnum):
    fast = "fast"
    balanced = "balanced"
    best = "best"


class Axis(StrEnum):
    Z = "Z"
    T = "T"
    C = "C"


class Backend(StrEnum):
    auto = "auto"
    simd = "simd"
    cuda = "cuda"
    triton = "triton"
    torch = "torch"
    reference = "reference"


def denoise(
    inputs: Annotated[
        list[Path],
        Argument(
            help="PNG, JPEG, WebP, HEIC, AVIF, TIFF, .npy, Zarr, NIfTI, MRC or FITS images, "
            "folders of them, or videos. '-' reads y4m from standard input.",
            readable=False,
        ),
    ],
    output: Annotated[
        str,  # a Path would lose the slash that marks a folder
        Option(
            "--output",
            "-o",
            metavar="PATH",
            help="A file, whose extension sets the format, or a folder. '-' writes y4m to "
            "standard output.",
        ),
    ],
    format: Annotated[
        str | None,
        Option(
            metavar="EXT",
            help="The format for the pictures in an output folder, such as jpg or tif, or for the "
            "videos, such as mp4. [default: each input's own]",
        ),
    ] = None,
    output_quality: Annotated[
        int | None,
        Option(
            metavar="Q",
            help="The quality of JPEG, WebP, HEIC and AVIF outputs, from 1 to 100. [default: like "
            "the input's, unless that would show]",
        ),
    ] = None,
    crf: Annotated[
        int | None,
        Option(
            metavar="N",
            help="The quality of H.264, H.265 and VP9 outputs: lower is better and larger. "
            "[default: follows the input's bit rate, unless that would show]",
        ),
    ] = None,
    frames: Annotated[
        str | None,
        Option(
            metavar="A:B",
            help="Try a part of a video: from frame A up to but not including B, counted from 0.",
        ),
    ] = None,
    sigma: Annotated[
        float | None,
        Option(
            help="The standard deviation of white noise, in the file's own values. A camera's "
            "noise is not white, so the figure printed for a photo does worse here than the "
            "estimate: use --noise to repeat an estimate. [default: estimated]"
        ),
    ] = None,
    noise: Annotated[
        Path | None,
        Option(
            metavar="FILE_OR_IMAGE",
            help="Give every image the noise of a profile from --save-noise, or of this picture.",
        ),
    ] = None,
    noise_from: Annotated[
        str | None,
        Option(
            metavar="X,Y,W,H",
            help="Measure the noise in this blank rectangle of each input, or of the --noise "
            "picture. It counts pixels from the top left corner, and 96×96 is a good size.",
        ),
    ] = None,
    noise_map: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Also write the standard deviation of each pixel of the one input, as TIFF, "
            ".npy or NIfTI.",
        ),
    ] = None,
    save_noise: Annotated[
        Path | None,
        Option(
            metavar="FILE.json",
            help="Save the noise of the one input, or of the --noise picture, as a profile.",
        ),
    ] = None,
    strength: Annotated[
        float, Option(help="Multiplies the noise: below 1 smooths less, and above 1 more.")
    ] = 1.0,
    chroma: Annotated[
        float, Option(help="Multiplies the colour noise, on top of --strength.")
    ] = 1.0,
    grain: Annotated[
        float, Option(help="The share of what was removed that is mixed back in, from 0 to 1.")
    ] = 0.0,
    remove_outliers: Annotated[
        bool,
        Option(
            "--remove-outliers",
            help="Replace hot pixels, cosmic rays and fireflies, which are otherwise kept.",
        ),
    ] = False,
    rician: Annotated[
        bool,
        Option("--rician", help="Also remove the noise floor of a magnitude image, as in MRI."),
    ] = False,
    quality: Annotated[
        Quality,
        Option(
            help="How long the denoiser works for a better result. It is not JPEG quality: for "
            "that, see --output-quality."
        ),
    ] = Quality.balanced,
    model: Annotated[
        str | None, Option(help="A saved model, or the paper's fixed prior 'rgb' or 'gray'.")
    ] = None,
    axes: Annotated[
        str | None,
        Option(
            help="For arrays and stacks, a letter for each axis: Y, X, S for colour and alpha, "
            "and any other for separate planes, as in ZYX, CYX or TYXS. It overrides a TIFF's tags."
        ),
    ] = None,
    along: Annotated[
        Axis | None,
        Option(
            case_sensitive=False,
            metavar="Z|T|C",
            help="Denoise a stack's planes jointly: Z for the slices of a volume, T for frames "
            "and C for spectral bands. [default: T for video, Z for NIfTI together with any "
            "series of volumes, and otherwise none]",
        ),
    ] = None,
    compare: Annotated[
        Path | None,
        Option(
            metavar="SHEET.png",
            help="Also draw a flat, a detailed and a dark part of the first image at full size: "
            "before, after and what was removed.",
        ),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace outputs that exist.")] = False,
    skip_existing: Annotated[
        bool, Option("--skip-existing", help="Resume: pass over inputs whose outputs exist.")
    ] = False,
    device: Annotated[
        str | None, Option(help="Such as cpu or cuda:1. [default: a GPU if there is one]")
    ] = None,
    backend: Annotated[Backend, Option(help="The kernels to use.")] = Backend.auto,
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="A running Dask scheduler, for Zarr inputs.")
    ] = None,
    max_megapixels: Annotated[
        float, Option(help="Refuse a larger image, which would be held in memory.")
    ] = MAX_MEGAPIXELS,
    traceback: Traceback = False,
) -> None:
    """Denoise images and videos, keeping their depth, alpha, pages, sound and metadata."""
    from patchpca.cli import outcomes
    from patchpca.files import axis_letters, comparison, noise_profile, saving, video
    from patchpca.files.batch import Batch
    from patchpca.files.cluster import connected
    from patchpca.files.denoised import DenoiseOptions
    from patchpca.files.document import ReadOptions
    from patchpca.files.formats import content_format
    from patchpca.files.noise_map import SUFFIXES
    from patchpca.files.planning import plan, sidecars
    from patchpca.files.region import Region

    for name, value in (("--sigma", sigma or 0), ("--strength", strength), ("--chroma", chroma)):
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} must be a finite number, zero or more, not {value}")
    if not 0 <= grain <= 1:
        raise ValueError(f"--grain must be from 0 to 1, not {grain}")
    region = None if noise_from is None else Region.parse(noise_from)
    for name, other in (("--noise", noise), ("--noise-from", region), ("--save-noise", save_noise)):
        if sigma is not None and other:
            raise ValueError(f"give --sigma or {name}, not both")
    if not max_megapixels > 0:
        raise ValueError(f"--max-megapixels must be above zero, not {max_megapixels}")
    if output_quality is not None and not 1 <= output_quality <= 100:
        raise ValueError(f"--output-quality must be from 1 to 100, not {output_quality}")
    if crf is not None and crf < 0:
        raise ValueError(f"--crf must be zero or more, not {crf}")
    if overwrite and skip_existing:
        raise ValueError("give --overwrite or --skip-existing, not both")
    letters = None if axes is None else axis_letters.checked(axes)
    read_options = ReadOptions(
        letters, max_megapixels, along.value if along else None, _part(frames)
    )
    # These warn of damaged EXIF and of irregular headers, which are copied as they are.
    warnings.filterwarnings("ignore", module="PIL|astropy|mrcfile")
    work = plan(inputs, output, format)
    videos = [job for job in work.jobs if video.is_video(job.source)]
    is_piped = work.jobs[0].target == video.PIPE
    if is_piped and sys.stdout.isatty():
        raise ValueError("-o - writes raw video, so send it to a pipe or a file")
    if videos and (noise or save_noise or noise_map or model or rician):
        raise ValueError(
            "--noise, --save-noise, --noise-map, --model and --rician are for pictures, "
            "not for videos"
        )
    if not videos and (frames or crf is not None):
        raise ValueError("--frames and --crf are for videos; pictures have --output-quality")
    if output_quality and not any(map(_can_be_lossy, work.jobs)):
        raise ValueError("--output-quality is for JPEG, WebP, HEIC and AVIF; videos have --crf")
    if skip_existing:
        extras = compare, save_noise, noise_map
        compare, save_noise, noise_map = (p if p and not p.exists() else None for p in extras)
    if compare:
        _check_extra_output(compare, PICTURES, overwrite, work, noise)
    if save_noise:
        _check_extra_output(save_noise, (".json",), overwrite, work, noise)
        if len(work.jobs) > 1 and not noise:
            raise ValueError("--save-noise needs one input, or a reference picture after --noise")
    if noise_map:
        _check_extra_output(noise_map, SUFFIXES, overwrite, work, noise)
        if len(work.jobs) > 1:
            raise ValueError("--noise-map needs one input")
    formats = {content_format(job.source) for job in work.jobs}
    has_stacks = formats & {"NumPy", "Zarr", "TIFF", "NIfTI", "MRC", "FITS"}
    if axes and not has_stacks:
        raise ValueError("--axes is for arrays and stacks; a photo or a video names its own axes")
    if along and not has_stacks and not (videos and along == Axis.T):
        raise ValueError(f"--along {along} is for arrays and stacks, such as .npy, Zarr and TIFF")
    if cluster and formats != {"Zarr"}:
        raise ValueError("--cluster takes only Zarr inputs, whose chunks its workers can share")

    # This machine's GPU says nothing about a cluster's.
    device = device or ("cpu" if cluster else None)
    reference = noise or (work.jobs[0].source if save_noise else None)
    profile = noise_profile.load(reference, read_options, region) if reference else None
    given = profile if noise else region or sigma
    options = DenoiseOptions(
        given,
        strength,
        quality.value,
        _load(model),
        device,
        backend.value,
        chroma,
        grain,
        remove_outliers,
        rician,
    )
    if not cluster and (device or backend != Backend.auto):
        options.check()
    work = work.without_existing() if skip_existing else work
    # The sheet shows the first image that can be read.
    readable = (job for job in work.jobs if content_format(job.source) or job in videos)
    compared = next(readable, None) if compare else None
    done: list[outcomes.Outcome] = []
    with ExitStack() as stack:
        sources = [job.source for job in work.jobs]
        check_shared = stack.enter_context(connected(cluster, sources)) if cluster else None
        stack.callback(outcomes.conclude, work, done, traceback)  # after an interrupt too
        origin = outcomes.ESTIMATED if sigma is None else "given"
        origin = f"from {noise or noise_from}" if noise or region else origin
        printing = outcomes.printing(done, len(work.jobs), origin, is_piped)
        report, advance = stack.enter_context(printing)
        choices = output_quality, crf, bool(noise_map)
        batch = Batch(read_options, options, overwrite, check_shared, compared, advance, *choices)
        batch.run(work.jobs, report)
    written = [*work.skipped, *(outcome.job for outcome in done if not outcome.error)]
    is_whole = _copy([*work.companions, *chain(*map(sidecars, written))], overwrite, skip_existing)
    if save_noise and profile and written:
        noise_profile.save(save_noise, profile, overwrite)
        say(f"Wrote {save_noise}, with the noise of {reference}.")
    for outcome in done:
        if noise_map and outcome.noise_map:
            outcome.noise_map.save(noise_map, overwrite, outcome.job.source)
            say(f"Wrote {noise_map}, with the noise of each pixel of {outcome.job.source}.")
        if compare and outcome.comparison:
            sheet, source = comparison.draw(outcome.comparison), outcome.job.source
            like = None if source == video.PIPE else source
            saving.save_pixels(compare, sheet, overwrite, like, outcome.comparison.icc)
            (complain if is_piped else say)(f"Wrote {compare}, with crops of {source}.")
    if any(outcome.error for outcome in done) or not is_whole:
        raise typer.Exit(1)


def _part(text: str | None) -> slice | None:
    if text is None:
        return None
    found = re.fullmatch("([0-9]{0,12}):([0-9]{0,12})", text)
    if not found or (found[2] and int(found[2]) <= int(found[1] or 0)):
        raise ValueError(f"--frames takes a range such as 100:150, :50 or 100:, not '{text}'")
    start, stop = int(found[1] or 0), int(found[2]) if found[2] else None
    return slice(start, stop) if start or stop else None


def _can_be_lossy(job: "Job") -> bool:
    """A TIFF is only if its input is JPEG-compressed."""
    from patchpca.files.formats import content_format

    own = content_format(job.source)
    return (job.format or own) in ("JPEG", "WebP", "HEIC", "AVIF") or own == (
        job.format or own
    ) == "TIFF"


def _copy(jobs: list["Job"], overwrite: bool, skip_existing: bool) -> bool:
    """Copy the files that go with the images. Gives whether all of them could be."""
    from patchpca.files import saving

    is_whole = True
    for source, target, _ in dict.fromkeys(jobs):
        try:
            if not (skip_existing and target.exists()):
                saving.copy(source, target, overwrite)
        except OSError as error:
            complain(f"error: cannot copy '{source}': {reason(error)}")
            is_whole = False
    return is_whole


def _load(model: str | None) -> Any:
    if model is None:
        return None
    from patchpca import AdaptivePatchPCA, PatchPCA
    from patchpca.models import storage

    if model in ("rgb", "gray"):
        return PatchPCA.load(model, value_range=(0, 1))  # the usual range of a float file
    adaptive = storage.kind_of(model) == "AdaptivePatchPCA"
    return AdaptivePatchPCA.load(model) if adaptive else PatchPCA.load(model)


def _check_extra_output(
    path: Path, suffixes: tuple[str, ...], overwrite: bool, work: "Plan", noise: Path | None
) -> None:
    check_output(path, suffixes, overwrite, noise, *(job.source for job in work.jobs))
    if path.resolve() in {job.target.resolve() for job in work.jobs}:
        raise ValueError(f"'{path}' is also where an image would be written")
