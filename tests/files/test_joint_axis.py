import numpy as np
import pytest
import tifffile
from file_samples import is_smoothed, ramp, with_noise

import patchpca

CLEAN = np.moveaxis(ramp(40, 48, 6), -1, 0) * 1000
STACK = with_noise(CLEAN, 25, np.uint16)
JOINT = {
    "Z": {"channel_axis": None, "z_axis": 0},
    "T": {"channel_axis": None, "time_axis": 0},
    "C": {"channel_axis": 0, "color": "spectral"},
}


@pytest.mark.parametrize("letter", JOINT)
@pytest.mark.parametrize("suffix", ["npy", "tif", "zarr"])
def test_along_gives_what_the_library_gives(denoise, suffix, letter):
    library = {"npy": np, "tif": tifffile}.get(suffix) or pytest.importorskip("zarr")
    save, load = (
        (library.imwrite, library.imread) if suffix == "tif" else (library.save, library.load)
    )
    save(f"in.{suffix}", STACK)
    axes = ["--axes", "CYX"] if letter == "C" and suffix != "tif" else []
    line = denoise(f"in.{suffix}", f"out.{suffix}", "--along", letter.lower(), *axes).out
    name = {"Z": "slices", "T": "frames", "C": "bands"}[letter]
    assert f"6 {name} denoised together" in line
    wanted = patchpca.denoise(STACK, **JOINT[letter])
    np.testing.assert_allclose(load(f"out.{suffix}"), wanted, atol=int(suffix == "zarr"))
    assert (wanted != patchpca.denoise(STACK, channel_axis=None)).mean() > 0.3


def test_a_hyperstack_keeps_its_channels_apart(denoise):
    stack = np.stack([STACK, STACK[::-1] // 4], axis=1)
    tifffile.imwrite("in.tif", stack, imagej=True, metadata={"axes": "ZCYX", "spacing": 2.5})
    denoise("in.tif", "out.tif", "--along", "Z")
    with tifffile.TiffFile("out.tif") as file:
        assert file.imagej_metadata["spacing"] == 2.5
        np.testing.assert_array_equal(file.asarray(), patchpca.denoise(stack, **JOINT["Z"]))


@pytest.mark.parametrize("planar", ["contig", "separate"])
def test_the_samples_of_a_tiff_can_be_bands(denoise, planar):
    axis = 0 if planar == "separate" else -1
    bands = np.moveaxis(STACK, 0, axis)
    tifffile.imwrite("in.tif", bands, photometric="minisblack", planarconfig=planar)
    assert "bands denoised together" in denoise("in.tif", "out.tif", "--along", "C").out
    wanted = patchpca.denoise(bands, channel_axis=axis, color="spectral")
    np.testing.assert_array_equal(tifffile.imread("out.tif"), wanted)


def test_colour_frames_keep_their_alpha(denoise):
    frames = np.stack([STACK, STACK[::-1], np.roll(STACK, 2, 0), STACK], axis=-1)
    np.save("in.npy", frames)
    denoise("in.npy", "out.npy", "--axes", "TYXS", "--along", "T")
    wanted = patchpca.denoise(frames[..., :3], channel_axis=-1, color=True, time_axis=0)
    np.testing.assert_array_equal(np.load("out.npy"), np.concatenate([wanted, frames[..., 3:]], -1))


@pytest.mark.parametrize("letter", JOINT)
def test_a_saved_profile_serves_a_joint_run(denoise, letter):
    np.save("in.npy", STACK)
    options = ["--axes", f"{letter}YX", "--along", letter]
    denoise("in.npy", "first.npy", *options, "--save-noise", "noise.json", "--compare", "sheet.png")
    denoise("in.npy", "out.npy", *options, "--noise", "noise.json")
    assert is_smoothed(np.load("out.npy"), STACK, CLEAN)


def test_an_axis_that_is_not_there_is_refused(denoise, refuse):
    tifffile.imwrite("in.tif", STACK, imagej=True, metadata={"axes": "CYX"})
    assert "its axes are CYX" in refuse("in.tif", "out.tif", "--along", "Z")
    tifffile.imwrite("one.tif", STACK[0])
    assert "together" not in denoise("one.tif", "out.tif", "--along", "Z").out


def test_the_saved_noise_of_a_padded_volume_repeats_its_result(denoise):
    np.save("in.npy", volume := np.pad(STACK.astype("f4"), ((9, 9), (0, 0), (0, 0))))
    denoise("in.npy", "first.npy", "--along", "z", "--save-noise", "noise.json")
    denoise("in.npy", "again.npy", "--along", "z", "--noise", "noise.json")
    first, again = np.load("first.npy"), np.load("again.npy")
    assert np.std(again - first) < 0.15 * np.std(first - volume)
