"""Noise files: JSON, with one entry for each plane. docs/denoising.md describes the fields."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from patchpca.atomic import atomic_path
from patchpca.noise.bands import BANDS
from patchpca.noise.description import Curve, PlaneNoise

FORMAT_VERSION = 1
_KIND = "patchpca.Noise"
LARGEST_FILE = 2**28  # bytes, which hold about 200,000 planes


def write(path: str | os.PathLike[str], planes: np.ndarray, joint: int) -> None:
    entries = [
        vars(plane) | {"curve": plane.curve and plane.curve._asdict()} for plane in planes.flat
    ]
    header = {"kind": _KIND, "format": FORMAT_VERSION, "shape": planes.shape, "joint": joint}
    text = json.dumps(header | {"planes": entries}, default=np.ndarray.tolist, allow_nan=False)
    with atomic_path(Path(path)) as partial:
        partial.write_text(text + "\n", "utf-8")


def read(path: str | os.PathLike[str]) -> tuple[np.ndarray, int]:
    """The arguments of `Noise`."""
    if Path(path).stat().st_size > LARGEST_FILE:
        raise ValueError(f"'{path}' is larger than a noise file can be, {LARGEST_FILE >> 20} MiB")
    try:
        found = json.loads(Path(path).read_bytes())
        if found["kind"] != _KIND:
            raise KeyError("kind")
        if found["format"] <= FORMAT_VERSION:
            joint, shape = int(found["joint"]), _numbers(found["shape"], (-1,), 1).astype(int)
            planes = np.array([_plane(entry, joint) for entry in found["planes"]])
            return planes.reshape(shape), joint
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"'{path}' is damaged or is not a patchpca noise file") from error
    raise ValueError(
        f"'{path}' has noise format {found['format']}, and this version of patchpca reads up to "
        f"{FORMAT_VERSION}: upgrade patchpca"
    )


def _numbers(value: Any, shape: tuple[int, ...], lowest: float = -np.inf) -> np.ndarray:
    numbers = np.array(value, float).reshape(shape)
    if not (numbers.size and np.isfinite(numbers).all() and (numbers >= lowest).all()):
        raise ValueError(f"{value} is out of range")
    return numbers


def _plane(entry: dict[str, Any], joint: int) -> PlaneNoise:
    spectrum, gains, curve, limits = (
        entry[key] for key in ("spectrum", "gains", "curve", "limits")
    )
    if curve is not None:
        knots = _numbers(curve["brightness"], (-1,))
        _numbers(np.diff(knots, prepend=knots[0]), knots.shape, 0)
        variance, slope = (
            _numbers(curve["variance"], knots.shape, 0),
            _numbers(curve["slope"], (), 0),
        )
        curve = Curve(knots, variance, float(slope))
    return PlaneNoise(
        float(_numbers(entry["sigma"], (), 0)),
        None if spectrum is None else _numbers(spectrum, (joint, BANDS), 0),
        None if gains is None else _numbers(gains, (joint,), 1e-30),
        curve,
        None if limits is None else tuple(_numbers(limits, (2,)).tolist()),
    )
