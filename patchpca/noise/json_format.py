"""Noise files: JSON, with one entry for each plane. docs/noise.md describes the fields."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from patchpca.noise.bands import BANDS, LAGS
from patchpca.noise.description import Curve, LevelMap, Logarithm, PlaneNoise
from patchpca.support.atomic import atomic_path

FORMAT_VERSION = 2  # it only adds keys, so format 1 is read as if those were null
_KIND = "patchpca.Noise"
LARGEST_FILE = 2**28  # bytes, which hold about 200,000 planes


def write(path: str | os.PathLike[str], planes: np.ndarray, joint: int) -> None:
    header = {"kind": _KIND, "format": FORMAT_VERSION, "shape": planes.shape, "joint": joint}
    text = json.dumps(header | {"planes": list(planes.flat)}, default=_plain, allow_nan=False)
    with atomic_path(Path(path)) as partial:
        partial.write_text(text + "\n", "utf-8")


def _plain(value: PlaneNoise | np.ndarray) -> dict[str, Any] | list:
    if isinstance(value, np.ndarray):
        return value.tolist()
    return {key: it._asdict() if hasattr(it, "_asdict") else it for key, it in vars(value).items()}


def read(path: str | os.PathLike[str]) -> tuple[np.ndarray, int]:
    """The arguments of `Noise`."""
    if Path(path).stat().st_size > LARGEST_FILE:
        raise ValueError(f"'{path}' is larger than a noise file can be, {LARGEST_FILE >> 20} MiB")
    try:
        found = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"'{path}' is not a patchpca noise file, or is damaged: {error}"
        ) from error
    if not isinstance(found, dict) or found.get("kind") != _KIND:
        raise ValueError(f"'{path}' is not a patchpca noise file")
    if isinstance(version := found.get("format"), int) and version > FORMAT_VERSION:
        raise ValueError(
            f"'{path}' has noise format {version}, and this version of patchpca reads up to "
            f"{FORMAT_VERSION}: upgrade patchpca"
        )
    try:
        _numbers(found, "format", (), 1)
        joint, shape = int(_numbers(found, "joint", (), 1)), _numbers(found, "shape", (-1,), 1)
        if not isinstance(entries := found.get("planes"), list) or len(entries) != shape.prod():
            raise ValueError('its "planes" do not fill its "shape"')
        return np.array([_plane(one, joint) for one in entries]).reshape(shape.astype(int)), joint
    except ValueError as error:
        raise ValueError(f"'{path}' is damaged: {error}") from error


def _numbers(entry: Any, key: str, shape: Any, lowest: float = -np.inf) -> np.ndarray:
    """`shape` may be just the number of axes."""
    with suppress(KeyError, TypeError, ValueError, OverflowError):
        numbers = np.array(entry[key], float)
        numbers = (
            numbers.transpose(range(shape)) if isinstance(shape, int) else numbers.reshape(shape)
        )
        if numbers.size and np.isfinite(numbers).all() and (numbers >= lowest).all():
            return numbers
    raise ValueError(f'its "{key}" is missing, has the wrong size, or is not a number in range')


def _plane(entry: Any, joint: int) -> PlaneNoise:
    def optional(key: str, shape: tuple[int, ...], lowest: float = -np.inf) -> np.ndarray | None:
        return None if entry.get(key) is None else _numbers(entry, key, shape, lowest)

    sigma, curve = float(_numbers(entry, "sigma", (), 0)), entry.get("curve")
    if curve is not None:
        knots = _numbers(curve, "brightness", (-1,))
        if (np.diff(knots) < 0).any():
            raise ValueError('its "brightness" does not ascend')
        variance = _numbers(curve, "variance", knots.shape, 0)
        curve = Curve(knots, variance, float(_numbers(curve, "slope", (), 0)))
    limits: Any = optional("limits", (2,))
    if limits is not None and limits[0] >= limits[1]:
        raise ValueError('its "limits" do not ascend')
    spectrum, gains = optional("spectrum", (joint, BANDS), 0), optional("gains", (joint,), 1e-300)
    if (level_map := entry.get("level_map")) is not None:
        size = tuple(map(int, _numbers(level_map, "size", (2,), 1)))
        level_map = LevelMap(_numbers(level_map, "factors", 2, 1e-300), size)
    limits = None if limits is None else (*limits,)
    lags = None if spectrum is None else optional("autocovariance", (joint, LAGS, LAGS))
    if (logarithm := entry.get("logarithm")) is not None:
        knee, own = float(_numbers(logarithm, "knee", (), 1e-300)), logarithm.get("noise")
        _numbers(own, "sigma", (), 0)
        logarithm = Logarithm(knee, _plane(own | {"logarithm": None}, joint))
    return PlaneNoise(sigma, spectrum, gains, curve, limits, level_map, lags, logarithm)
