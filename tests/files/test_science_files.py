import gzip
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tifffile
from file_samples import is_smoothed, plane_by_plane, ramp, with_noise
from PIL import Image

import patchpca

nibabel = pytest.importorskip("nibabel")
mrcfile = pytest.importorskip("mrcfile")
fits = pytest.importorskip("astropy.io.fits")

CLEAN = np.moveaxis(ramp(40, 48, 6), -1, 0) * 1000
VOLUME = with_noise(CLEAN, 25, np.int16)


def content(name):
    data = Path(name).read_bytes()
    return gzip.decompress(data) if name.endswith(".gz") else data


def save(name):
    if ".nii" in name:
        nibabel.save(nibabel.Nifti1Image(VOLUME.T, np.eye(4)), name)
    elif ".mrc" in name:
        mrcfile.new(name, VOLUME, compression="gzip" if name.endswith(".gz") else None).close()
    else:
        fits.writeto(name, VOLUME)
    return name


@pytest.mark.parametrize(
    ("name", "kind", "order"),
    [("a.nii", "Nifti1", "<"), ("a.nii.gz", "Nifti1", ">"), ("a.NII", "Nifti2", "<")],
)
def test_nifti_keeps_its_header_and_is_denoised_as_a_volume(denoise, name, kind, order):
    series = np.stack([VOLUME, VOLUME[::-1]])
    header = getattr(nibabel, f"{kind}Header")(endianness=order)
    header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"kept"))
    image = getattr(nibabel, f"{kind}Image")(series.T, np.diag([1, 2, 3, 1]), header, dtype="i2")
    nibabel.save(image, name)
    assert "6 slices denoised together, header copied" in denoise(name, f"o{name}").out
    assert content(f"o{name}")[: -series.nbytes] == content(name)[: -series.nbytes]
    wanted = patchpca.denoise(series, channel_axis=None, z_axis=1)
    np.testing.assert_array_equal(np.asarray(nibabel.load(f"o{name}").dataobj).T, wanted)


def test_scaled_nifti_is_read_in_its_true_units(denoise):
    image = nibabel.Nifti1Image(VOLUME.T, np.eye(4))
    image.header.set_slope_inter(0.01, -3)
    nibabel.save(image, "in.nii")
    denoise("in.nii", "out.nii", "--sigma", 0.25)
    assert "header left out" in denoise("in.nii", "out.npy", "--sigma", 0.25).out
    assert content("out.nii")[:352] == content("in.nii")[:352]
    values = nibabel.load("out.nii").get_fdata().T
    assert is_smoothed(values, VOLUME * 0.01 - 3, CLEAN * 0.01 - 3)
    np.testing.assert_allclose(np.load("out.npy"), values, atol=0.00501)


def test_nifti_labels_are_refused(refuse):
    image = nibabel.Nifti1Image(VOLUME.T, np.eye(4))
    image.header.set_intent("label")
    nibabel.save(image, "in.nii")
    assert "labels" in refuse("in.nii", "out.nii")


def test_mrc_keeps_its_headers_and_renews_its_statistics(denoise):
    with mrcfile.new("in.mrc", VOLUME.astype(">f4")) as file:
        file.voxel_size = (1.5, 2, 3)
        file.set_extended_header(np.frombuffer(b"tilt angles!", "V12"))
        file.header.exttyp = b"SERI"
    assert "6 slices denoised together" in denoise("in.mrc", "out.mrc", "--along", "Z").out
    assert mrcfile.validate("out.mrc")
    assert is_smoothed(mrcfile.read("out.mrc"), VOLUME, CLEAN)
    for part in (slice(0, 76), slice(88, 216), slice(220, 1036)):
        assert content("out.mrc")[part] == content("in.mrc")[part]


def test_old_mrc_bytes_are_unsigned(denoise):
    noisy = with_noise(CLEAN / 4, 6, np.uint8)
    with mrcfile.new("in.mrc", noisy.view(np.int8)) as file:
        file.header.dmin, file.header.dmax = noisy.min(), noisy.max()
    denoise("in.mrc", "out.mrc")
    np.testing.assert_array_equal(mrcfile.read("out.mrc").view(np.uint8), plane_by_plane(noisy))


@pytest.mark.parametrize(("flags", "dtype", "shift"), [(0, np.uint8, 0), (1, np.int8, -128)])
def test_imods_flag_decides_the_sign_of_bytes(denoise, flags, dtype, shift):
    noisy = with_noise(CLEAN / 4 + shift, 6, dtype)
    with mrcfile.new("in.mrc", noisy.view(np.int8)) as file:
        file.header.dmax = 255 if flags else 0  # each speaks for the other sign
    data = content("in.mrc")
    Path("in.mrc").write_bytes(data[:152] + b"IMOD" + bytes([flags]) + data[157:])
    denoise("in.mrc", "out.mrc")
    np.testing.assert_array_equal(mrcfile.read("out.mrc").view(dtype), plane_by_plane(noisy))


def test_a_claimed_mrc_header_is_not_allocated(refuse):
    data = content(save("in.mrc"))
    Path("in.mrc").write_bytes(data[:92] + (2**31 - 1).to_bytes(4, "little") + data[96:])
    tracemalloc.start()
    try:
        assert "truncated" in refuse("in.mrc", "out.mrc")
        assert tracemalloc.get_traced_memory()[1] < 2**30
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", [fits.ImageHDU, fits.CompImageHDU])
def test_an_unnamed_error_map_is_copied(denoise, kind):
    fits.HDUList([fits.PrimaryHDU(), kind(VOLUME[0]), kind(VOLUME[1])]).writeto("in.fits")
    assert "extension copied" in denoise("in.fits", "out.fits").out
    np.testing.assert_array_equal(fits.getdata("out.fits", 1), plane_by_plane(VOLUME[0]))
    np.testing.assert_array_equal(fits.getdata("out.fits", 2), VOLUME[1])


@pytest.mark.parametrize("name", ["a.fits", "a.fits.gz"])
@pytest.mark.parametrize("start", [b"XTENSION= 'FOREIGN '", b"XTENSION= 'IMAGE    ", bytes(2880)])
def test_non_standard_fits_units_are_copied(denoise, refuse, name, start):
    fits.HDUList([fits.PrimaryHDU(VOLUME[0]), fits.ImageHDU(VOLUME[1])]).writeto("whole.fits")
    first, second = content("whole.fits")[: 3 * 2880], content("whole.fits")[3 * 2880 :]
    second = start + second[len(start) :]
    Path(name).write_bytes(gzip.compress(first + second) if "gz" in name else first + second)
    denoise(name, name, "--overwrite")
    assert content(name)[len(first) :] == second
    result = np.frombuffer(content(name), ">i2", VOLUME[0].size, 2880).reshape(40, 48)
    np.testing.assert_array_equal(result, plane_by_plane(VOLUME[0]))
    Path("b.fits").write_bytes(first.replace(b"   T", b"   F", 1))
    assert "does not follow the FITS standard" in refuse("b.fits", "c.fits")


@pytest.mark.parametrize("name", ["a.fits", "a.fits.gz"])
def test_fits_denoises_only_its_science_images(denoise, name):
    unsigned = VOLUME.astype(np.uint16) + 32300
    units = [fits.PrimaryHDU(header=fits.Header({"OBJECT": "M 31"}))]
    units += [fits.ImageHDU(unsigned[i], name=n) for i, n in enumerate(["DQ", "SCI", "ERR", "SCI"])]
    units.append(fits.BinTableHDU.from_columns([fits.Column("x", "J", array=[1, 2])], name="STARS"))
    fits.HDUList(units).writeto(name, checksum=True)
    line = denoise(name, f"o{name}").out
    assert "16-bit grey, 2 images" in line and "DQ extension copied" in line
    with fits.open(name) as before, fits.open(f"o{name}") as after:
        for old, new in zip(before, after, strict=True):
            assert new.verify_checksum() == new.verify_datasum() == 1
            assert list(new.header) == list(old.header)
            wanted = plane_by_plane(old.data) if old.name == "SCI" else old.data
            np.testing.assert_array_equal(new.data, wanted)


def test_fits_keeps_its_scaling_and_its_blanks(denoise):
    stored = VOLUME[0].copy()
    stored[5:9, 7] = -999
    unit = fits.PrimaryHDU(stored)
    unit.header.update(BSCALE=0.5, BZERO=100.0, BLANK=-999)
    unit.writeto("in.fits")
    denoise("in.fits", "out.fits", "--sigma", 12.5)
    assert content("out.fits")[:2880] == content("in.fits")[:2880]
    result = fits.getdata("out.fits", do_not_scale_image_data=True)
    np.testing.assert_array_equal(result == -999, stored == -999)
    assert is_smoothed(result[9:], stored[9:], CLEAN[0, 9:])


@pytest.mark.parametrize("dtype", ["u2", "i2", "f4"])
def test_compressed_fits_stays_compressed(denoise, dtype):
    fits.CompImageHDU(VOLUME[0].astype(dtype)).writeto("in.fz")
    denoise("in.fz", "out.fz")
    with fits.open("out.fz") as units:
        assert isinstance(units[1], fits.CompImageHDU) and units[1].data.dtype.str[1:] == dtype
        assert is_smoothed(units[1].data, VOLUME[0], CLEAN[0])


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.mrc", "a.mrc.gz", "a.fits", "a.fits.gz"])
def test_truncated_files_are_refused(denoise, refuse, name):
    whole = Path(save(name)).read_bytes()
    assert "over the limit" in refuse(name, f"o{name}", "--max-megapixels", 0.005)
    denoise(name, name, "--overwrite")
    for length in (0, 100, 350, 1000, len(whole) // 2, len(whole) - 3000):
        Path(name).write_bytes(whole[:length])
        assert "truncated" in refuse(name, name, "--overwrite")


@pytest.mark.parametrize("name", ["a.hdr", "a.img"])
def test_a_pair_of_files_is_named_as_such(refuse, name):
    nibabel.save(nibabel.Nifti1Pair(VOLUME.T, np.eye(4)), name)
    assert ".hdr/.img pair" in refuse(name, "out.nii")


def test_a_fits_cut_inside_a_later_header_is_refused(refuse):
    fits.HDUList([fits.PrimaryHDU(VOLUME[0]), fits.ImageHDU(VOLUME[1])]).writeto("in.fits")
    Path("in.fits").write_bytes(content("in.fits")[: 3 * 2880 + 400])
    assert "truncated" in refuse("in.fits", "out.fits")


@pytest.mark.parametrize("name", ["out.nii.gz", "out.mrc", "out.fits"])
def test_conversions_keep_the_pixels(denoise, refuse, name):
    stack = VOLUME.astype(np.uint16)
    tifffile.imwrite("in.tif", stack)
    denoise("in.tif", name)
    denoise(name, "back.tif", "--grain", 1)
    np.testing.assert_array_equal(tifffile.imread("back.tif"), plane_by_plane(stack))
    Image.new("RGB", (9, 9)).save("in.png")
    assert "cannot hold colour" in refuse("in.png", f"o{name}")


@pytest.mark.parametrize(
    ("name", "module", "library"),
    [("a.nii", "nifti", "nibabel"), ("a.mrc", "mrc", "mrcfile"), ("a.fits", "fits", "astropy.io")],
)
def test_the_missing_extra_is_named(refuse, monkeypatch, name, module, library):
    save(name)
    monkeypatch.delitem(sys.modules, f"patchpca.files.formats.{module}", raising=False)
    monkeypatch.setitem(sys.modules, library, None)
    assert "pip install 'patchpca[science]'" in refuse(name, f"o{name}")


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_single_nifti_slice_is_denoised_in_any_plane(denoise, axis):
    nibabel.save(nibabel.Nifti1Image(np.expand_dims(VOLUME[0].T, axis), np.eye(4)), "in.nii")
    denoise("in.nii", "out.nii")
    result = np.asarray(nibabel.load("out.nii").dataobj).squeeze(axis).T
    np.testing.assert_array_equal(result, plane_by_plane(VOLUME[0]))


def test_a_tomogram_keeps_an_extension_that_names_no_format(denoise, refuse):
    Path(save("in.mrc")).rename("in.rec")
    denoise("in.rec", "out.rec")
    np.testing.assert_array_equal(mrcfile.read("out.rec"), plane_by_plane(VOLUME))
    Path("old.rec").write_bytes(content("in.rec").replace(b"MAP ", bytes(4), 1))
    assert "no 'MAP' in its header" in refuse("old.rec", "new.rec")


def test_lossless_fits_compression_stays_lossless_and_has_checksums(denoise):
    noisy = with_noise(CLEAN[0], 25, np.float32)
    unit = fits.CompImageHDU(noisy, compression_type="GZIP_2", quantize_level=0)
    unit.writeto("in.fz", checksum=True)
    denoise("in.fz", "out.fz")
    np.testing.assert_array_equal(fits.getdata("out.fz"), plane_by_plane(noisy))
    with fits.open("out.fz", disable_image_compression=True) as units:
        assert units[1].verify_checksum() == 1
