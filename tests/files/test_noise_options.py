"""`--noise-from`, `--noise-map`, and the note that next to nothing was removed."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from file_samples import noisy
from PIL import Image, ImageOps
from scipy.ndimage import gaussian_filter

import patchpca
from patchpca import Noise
from patchpca.files.region import Region


def grainy(*shape):
    """A bright square in the lower right quarter, under noise that is drawn out along the rows."""
    clean = np.full(shape, 100.0)
    clean[..., shape[-2] // 2 :, shape[-1] // 2 :] = 160
    grain = gaussian_filter(np.random.default_rng(0).normal(0, 30, shape), (0.6, 2), axes=(-2, -1))
    return (clean + grain).astype("f4"), clean


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_region_counts_in_the_picture_as_it_is_shown(orientation):
    stored = np.arange(35, dtype="u1").reshape(5, 7)
    image = Image.fromarray(stored)
    image.getexif()[274] = orientation
    shown = np.asarray(ImageOps.exif_transpose(image))
    found = stored[Region(1, 0, 3, 2).stored(stored.shape, orientation)]
    assert set(found.flat) == set(shown[:2, 1:4].flat)


@pytest.mark.parametrize("along", [None, "Z", "T", "C"])
def test_a_region_mirrors_the_function(denoise, along):
    if along == "T":
        pytest.importorskip("cv2")
    image, _ = grainy(4, 80, 128)
    np.save("a.npy", image)
    options = ["--axes", f"{along or 'Z'}YX", *["--along", along] * bool(along)]
    assert "from 8,0,56,40)" in denoise("a.npy", "b.npy", "--noise-from=8,0,56,40", *options).out
    layout = {
        None: {"channel_axis": None},
        "Z": {"z_axis": 0},
        "T": {"time_axis": 0},
        "C": {"color": "spectral", "channel_axis": 0},
    }[along]
    noise = Noise.from_sample(image[:, :40, 8:64], **layout)
    np.testing.assert_array_equal(np.load("b.npy"), patchpca.denoise(image, noise, **layout))


def test_a_dark_frame_serves_other_pictures_and_is_saved(denoise, refuse):
    image, clean = grainy(64, 96)
    np.save("a.npy", image), np.save("dark.npy", dark := (image - clean)[::-1].astype("f4"))
    region = "--noise-from=0,0,96,64"
    denoise("a.npy", "b.npy", "--noise", "dark.npy", region, "--save-noise", "dark.json")
    for noise in (Noise.from_sample(dark), Noise.load("dark.json")):
        np.testing.assert_array_equal(np.load("b.npy"), patchpca.denoise(image, noise))
    assert "needs a picture" in refuse("a.npy", "c.npy", "--noise", "dark.json", region)


@pytest.mark.parametrize("along", ["Z", "T"])
def test_the_noise_saved_from_a_region_of_a_stack_repeats_its_result(denoise, along):
    pytest.importorskip("cv2")
    tifffile.imwrite("a.tif", grainy(6, 96, 128)[0], metadata={"axes": f"{along}YX"})
    denoise("a.tif", "b.tif", "--along", along, "--noise-from=0,0,48,48", "--save-noise", "n.json")
    denoise("a.tif", "c.tif", "--along", along, "--noise", "n.json")
    np.testing.assert_allclose(tifffile.imread("b.tif"), tifffile.imread("c.tif"), atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--noise-from=0,0,48"], "X,Y,W,H"),
        (["--noise-from=0,0,0,48"], "X,Y,W,H"),
        (["--noise-from=100,0,48,48"], "it is 128×96"),
        (["--noise-from=0,0,20,20"], "too small"),
        (["--noise-from=32,16,64,64"], "not blank"),
        (["--noise-from=0,0,48,48", "--sigma=3"], "not both"),
        (["--noise-map=map.png"], "must end in"),
        (["--noise-map=a.npy", "--overwrite"], "both an input and an output"),
        (["--noise-map=b.npy"], "also where"),
    ],
)
def test_what_cannot_work_is_refused(refuse, options, message):
    np.save("a.npy", grainy(96, 128)[0])
    assert message in refuse("a.npy", "b.npy", *options)


def test_a_region_of_a_video_serves_its_luma_and_its_chroma(denoise):
    pytest.importorskip("cv2"), pytest.importorskip("av")
    (luma, clean), (chroma, tint) = grainy(6, 96, 128), grainy(6, 2, 48, 64)
    samples, truth = (
        np.hstack([one.reshape(6, -1) for one in pair]) for pair in ((luma, chroma), (clean, tint))
    )
    frames = b"".join(b"FRAME\n" + one.round().astype("u1").tobytes() for one in samples)
    Path("a.y4m").write_bytes(b"YUV4MPEG2 W128 H96 F25:1 Ip C420jpeg\n" + frames)
    assert "(noise 7." in denoise("a.y4m", "b.y4m", "--noise-from=0,0,128,44").out
    result = np.fromfile("b.y4m", "u1")[-len(frames) :].reshape(6, -1)[:, 6:]
    for part in np.s_[:, : luma[0].size], np.s_[:, luma[0].size :]:
        assert (result - truth)[part].std() < 0.4 * (samples - truth)[part].std()


@pytest.mark.parametrize("samples", [(), (2,), (3,), (4,)])
def test_the_map_of_a_photo_is_upright_and_has_no_alpha(denoise, samples):
    image, exif = noisy(48, 64, *samples), Image.Exif()
    exif[274] = 6
    Image.fromarray(image).save("a.png", exif=exif)
    denoise("a.png", "b.png", "--noise-map", "map.tif", "--save-noise", "noise.json")
    colours = np.atleast_3d(image)[..., : 3 if samples > (2,) else 1]
    wanted = np.rot90(Noise.load("noise.json").sigma_map(colours), -1)
    np.testing.assert_array_equal(tifffile.imread("map.tif").reshape(wanted.shape), wanted)


@pytest.mark.parametrize("series", [(), (3,)])
def test_the_map_of_a_nifti_file_is_one_volume_in_its_place_and_units(denoise, series):
    nibabel = pytest.importorskip("nibabel")
    affine = np.array([[0, -2, 0, 30], [2.5, 0, 0, -7], [0, 0, 3, 11], [0, 0, 0, 1]])
    voxels = np.random.default_rng(0).normal(500, 10, (40, 48, 6, *series))
    image = nibabel.Nifti1Image(voxels, affine, dtype="i2")  # which scales them
    image.set_qform(affine, "scanner")
    nibabel.save(image, "a.nii")
    denoise("a.nii", "b.nii", "--noise-map", "map.nii.gz")
    found = nibabel.load("map.nii.gz")
    assert (found.shape, found.get_data_dtype()) == ((40, 48, 6), np.float32)
    for own in (found.get_sform(), found.get_qform(coded=True)[0]):
        np.testing.assert_allclose(own, affine, atol=1e-5)
    assert np.median(found.get_fdata()) == pytest.approx(10, rel=0.1)


def test_the_line_says_when_next_to_nothing_was_removed(denoise):
    smooth = gaussian_filter(np.random.default_rng(0).normal(0, 100, (64, 64)), 5)
    np.save("clean.npy", smooth), np.save("noisy.npy", smooth + noisy(64, 64))
    assert "--noise-from" in denoise("clean.npy", "a.npy").out
    assert "--noise-from" not in denoise("clean.npy", "b.npy", "--sigma=0").out
    assert "--noise-from" not in denoise("noisy.npy", "c.npy").out
    assert "--noise-from" not in denoise("noisy.npy", "d.npy", "--strength=0").out
