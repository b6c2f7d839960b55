"""Faint counts keep their total in every kind of file, and outliers can be removed from them."""

from pathlib import Path

import numpy as np
import pytest
import tifffile

COUNTS = np.random.default_rng(0).poisson(0.2, (24, 48, 64))


def assert_denoised_with_the_total_kept(result, counts=COUNTS):
    assert (
        result.mean() == pytest.approx(counts.mean(), rel=0.02)
        and result.std() < 0.95 * counts.std()
    )


@pytest.mark.parametrize("options", [[], ["--sigma", 1.35]])
@pytest.mark.parametrize(("slope", "intercept"), [(3, 100), (-3, 0)])
def test_a_scaled_nifti(denoise, slope, intercept, options):
    nibabel = pytest.importorskip("nibabel")
    image = nibabel.Nifti1Image(COUNTS.T.astype("u1"), np.eye(4))
    image.header.set_slope_inter(slope, intercept)
    nibabel.save(image, "in.nii")
    assert "(noise 1." in denoise("in.nii", "out.nii", *options).out
    assert_denoised_with_the_total_kept((nibabel.load("out.nii").get_fdata() - intercept) / slope)


def test_a_scaled_fits_with_a_blank_pixel(denoise):
    fits = pytest.importorskip("astropy.io.fits")
    unit = fits.PrimaryHDU(COUNTS.astype("i2"))
    unit.data[0, 0, 0] = -999
    unit.header.update(BSCALE=0.25, BZERO=7, BLANK=-999)
    unit.writeto("in.fits")
    denoise("in.fits", "out.fits")
    first, *others = fits.getdata("out.fits", do_not_scale_image_data=True).ravel()
    assert first == -999
    assert_denoised_with_the_total_kept(np.array(others))


def test_beside_a_pixel_with_no_data(denoise):
    plane = COUNTS.reshape(192, -1).astype("u1")
    plane[5, 5] = 255
    tifffile.imwrite("in.tif", plane, extratags=[(42113, "s", 0, "255")])
    denoise("in.tif", "out.tif")
    result = tifffile.imread("out.tif")
    np.testing.assert_array_equal(result == 255, plane == 255)
    assert_denoised_with_the_total_kept(result[plane < 255])


@pytest.mark.parametrize(("rate", "mark"), [(0.3, 1), (2, 2), (2, 0)])
def test_a_mark_for_no_data_that_lies_among_the_counts(denoise, rate, mark):
    plane = np.random.default_rng(0).poisson(rate, (256, 256)).astype("u2")
    tifffile.imwrite("in.tif", plane, extratags=[(42113, "s", 0, str(mark))])
    denoise("in.tif", "out.tif")
    result, known = tifffile.imread("out.tif"), plane != mark
    np.testing.assert_array_equal(result != mark, known)
    assert result[known].mean() == pytest.approx(plane[known].mean(), rel=0.05)
    assert result.max() < plane.max()


def test_the_pages_of_a_tiff_do_not_add_up_their_rounding_errors(denoise):
    tifffile.imwrite("in.tif", COUNTS.astype("u2"))
    denoise("in.tif", "out.tif")
    assert tifffile.imread("out.tif").sum(0).std() < COUNTS.sum(0).std() / 2


def test_a_faint_tint_in_the_chroma_of_a_video(denoise):
    pytest.importorskip("av")
    luma, chroma = np.full((8, 48 * 64), 300), 512 + COUNTS[:8].reshape(8, -1)[:, : 48 * 32]
    frames = np.hstack([luma + COUNTS[8:16].reshape(8, -1), chroma]).astype("<u2")
    with Path("in.y4m").open("wb") as file:
        file.write(b"YUV4MPEG2 W64 H48 F25:1 Ip A1:1 C420p10\n")
        file.writelines(b"FRAME\n" + frame.tobytes() for frame in frames)
    denoise("in.y4m", "out.y4m")
    with Path("out.y4m").open("rb") as file:
        file.readline()
        result = np.frombuffer(file.read(), "<u2").reshape(8, -1)[:, 3 + 48 * 64 :]
    assert (result - 512.0).mean() == pytest.approx((chroma - 512).mean(), rel=0.05)


def test_remove_outliers(denoise):
    image = np.random.default_rng(0).normal(500, 5, (40, 40)).astype("u2")
    image[10, 20] = 9000
    tifffile.imwrite("in.tif", image)
    denoise("in.tif", "kept.tif")
    denoise("in.tif", "removed.tif", "--remove-outliers")
    assert tifffile.imread("kept.tif").max() == 9000 and tifffile.imread("removed.tif").max() < 510
