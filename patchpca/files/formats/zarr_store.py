"""Zarr arrays and OME-Zarr images, streamed through Dask a few chunks at a time."""

import base64
import math
import os
import re
import shutil
import struct
from collections.abc import Iterator
from dataclasses import replace
from itertools import filterfalse
from numbers import Real
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from patchpca.files import axis_letters, convert
from patchpca.files.document import Document, Raster, ReadOptions
from patchpca.files.formats import is_zarr

try:
    import dask.array as da
    import zarr

    from patchpca.files.formats import zarr_writing
except ImportError as error:
    raise ImportError("Zarr needs the dask extra: pip install 'patchpca[dask]'") from error

_TASK_PIXELS = 2**20  # a few rows of tasks wait in memory for their neighbours
_SHORTEST_SIDE = 512  # or the halo would be much of the work
_NEW_CHUNK_SIDE = 1024
_OME_PARTS = ("labels", "tables")
_CHUNK_NAME = re.compile(r"(c|\d+)(\.\d+)*")  # of a chunk's file, or of a folder of them


class Member(NamedTuple):
    """An array of the store that is an image."""

    path: str
    axes: str
    chunks: tuple[int, ...]


class Original(NamedTuple):
    root: Path
    members: list[Member]


def read(path: Path, options: ReadOptions) -> Document:
    path = path.resolve()  # a cluster's workers have another working folder
    members, shapes = [], []
    rasters: list[Raster] = []
    # A level that is named directly has its description in the group around it.
    if any(_holds_labels(zarr.open(one, mode="r")) for one in filter(is_zarr, (path, path.parent))):
        raise ValueError("it holds labels, which number objects and have no noise")
    images, others = _arrays(root := zarr.open(path, mode="r"))
    for name, array, names, level in images:
        named = options.axes or axis_letters.from_names(names)
        axes = axis_letters.of_array(named, da.from_array(array, name=False), options.along)
        chunks = _task_chunks(array.shards or array.chunks, array.shape, axes)
        options.check_size((*chunks, 1))
        lazy = da.from_array(array, chunks, name=False, inline_array=True)
        raster = axis_letters.to_raster(axes, array.shape, array.dtype, lazy.copy, options.along)
        raster = replace(raster, nodata=_nodata(array))
        if level:
            scale = raster.shape[-2] / rasters[-level].shape[-2]
            raster = replace(raster, scale=min(scale, math.nextafter(1, 0)))
        members.append(Member(name, axes, chunks))
        rasters.append(raster)
        shapes.append(array.shape)

    def axes_and_shape() -> tuple[str, tuple[int, ...]]:
        if sum(raster.scale == 1 for raster in rasters) > 1:
            raise ValueError("it holds several images, which only another .zarr can hold")
        return members[0].axes, shapes[0]

    original, own = Original(path, members), ("attributes",) * bool(root.attrs)
    return Document(
        "Zarr", rasters, axes_and_shape, original=original, copied=others, own_metadata=own
    )


def _holds_labels(node: Any) -> bool:
    """Whether it is one of OME-Zarr's label images, or the group that lists them."""
    attributes = node.attrs.get("ome", node.attrs)
    is_list = isinstance(node, zarr.Group) and "labels" in attributes
    return "image-label" in attributes or (is_list and "multiscales" not in attributes)


def _nodata(array: Any) -> float | None:
    """The value that marks missing pixels, as xarray stores it. NaN needs no marking."""
    by_xarray = array.metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in array.attrs
    value = array.attrs.get("_FillValue")
    if isinstance(value, str) and value.endswith("="):
        (value,) = struct.unpack("<d", base64.b64decode(value))
    elif value is None and by_xarray:  # other writers have a fill of 0, which is a real value
        value = array.fill_value or None
    return float(value) if isinstance(value, Real) and not math.isnan(value) else None


def _arrays(root: Any) -> tuple[list[tuple[str, Any, Any, int]], tuple[str, ...]]:
    """Each image array's path, itself, its dimension names and its level in a pyramid.

    With them come the kinds of the other arrays.
    """
    if isinstance(root, zarr.Array):
        names = getattr(root.metadata, "dimension_names", None)
        return [("", root, names or root.attrs.get("_ARRAY_DIMENSIONS"), 0)], ()
    nodes = dict(sorted(root.members(max_depth=None), key=lambda member: member[0]))
    groups = {"": root} | {name: n for name, n in nodes.items() if isinstance(n, zarr.Group)}
    found = {}
    for name, group in groups.items():
        if not ("labels" in PurePosixPath(name).parts or _holds_labels(group)):
            for path, names, level in _pyramid(name, group.attrs.get("ome", group.attrs)):
                if not isinstance(nodes.get(path), zarr.Array):
                    raise ValueError(f"its metadata names an array '{path}' that is not in it")
                found[path] = (path, nodes[path], names, level)
    if not found:
        arrays = ", ".join([name for name in nodes if name not in groups][:5]) or "it has none"
        raise ValueError(f"it is a group and not OME-Zarr: give the path of one array ({arrays})")
    others = (PurePosixPath(name).parts for name in nodes.keys() - groups.keys() - found.keys())
    kinds = {
        next((one for one in parts if one in _OME_PARTS), "further arrays") for parts in others
    }
    return list(found.values()), tuple(sorted(kinds))


def _pyramid(group: str, attributes: Any) -> Iterator[tuple[str, list[str], int]]:
    for pyramid in attributes.get("multiscales", ()):
        axes = pyramid.get("axes", "tczyx")
        names = [axis["name"] if isinstance(axis, dict) else axis for axis in axes]
        for level, dataset in enumerate(pyramid["datasets"]):
            yield str(PurePosixPath(group, dataset["path"])), names, level


def _task_chunks(stored: tuple[int, ...], shape: tuple[int, ...], axes: str) -> tuple[int, ...]:
    """Whole stored chunks, so that no two tasks write to one, grown to a worthwhile size."""
    y, x = axes.index("Y"), axes.index("X")
    chunks = [
        size if axis == "S" else unit for axis, unit, size in zip(axes, stored, shape, strict=True)
    ]
    planes = math.prod(unit for axis, unit in zip(axes, stored, strict=True) if axis not in "YXS")
    pixels = _TASK_PIXELS // planes

    def grown(axis: int, wanted: int) -> int:
        return stored[axis] * math.ceil(max(wanted, _SHORTEST_SIDE) / stored[axis])

    chunks[x] = min(grown(x, math.isqrt(pixels)), shape[x])
    chunks[y] = grown(y, pixels // chunks[x])
    return tuple(map(min, chunks, shape))


def check_replaceable(target: Path, source: Path | None) -> None:
    """A group is replaced only by a group that has everything that it has."""
    if _is_group(target):
        if not (source and _is_group(source)):
            raise FileExistsError(
                f"'{target}' is a Zarr group, which one array never replaces; to add an array to "
                f"it, write to '{target / 'denoised.zarr'}'"
            )
        if lost := next(_only_in(target, source), None):
            raise FileExistsError(f"replacing the Zarr group '{target}' would delete '{lost}'")


def _is_group(path: Path) -> bool:
    return is_zarr(path) and isinstance(zarr.open(path, mode="r"), zarr.Group)


def _only_in(folder: Path, other: Path) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        twin = other / entry.name
        if entry.name.startswith(".") or entry.name == "zarr.json":
            continue
        if not twin.exists():
            yield entry
        elif entry.is_dir() and (_is_group(entry) or not is_zarr(entry)):
            yield from _only_in(entry, twin)


def write(path: Path, document: Document) -> None:
    if document.format != "Zarr":
        array, axes = convert.as_array(document)
        sides = {"Y": _NEW_CHUNK_SIDE, "X": _NEW_CHUNK_SIDE, "S": max(array.shape)}
        chunks = tuple(min(sides.get(a, 1), n) for a, n in zip(axes, array.shape, strict=True))
        options: Any = {"chunks": chunks, "dimension_names": list(axes.lower())}
        with zarr_writing.settling():
            zarr.create_array(str(path), data=array, **options)
        return
    root, members = document.original
    _copy_all_but_pixels(root, path, {root / member.path for member in members})
    for member, raster in zip(members, document.rasters, strict=True):
        source = axis_letters.from_raster(raster.load(), member.axes).rechunk(member.chunks)
        zarr_writing.store(source, zarr.open_array(path / member.path, mode="r+"))


def _copy_all_but_pixels(root: Path, destination: Path, images: set[Path]) -> None:
    def fail(error: OSError) -> None:
        raise error

    for name, folders, files in os.walk(root, onerror=fail, followlinks=True):
        folder = Path(name)
        if folder in images:
            for names in (folders, files):
                names[:] = filterfalse(_CHUNK_NAME.fullmatch, names)
        copy = destination / folder.relative_to(root)
        copy.mkdir()
        for file in files:
            shutil.copyfile(folder / file, copy / file)
