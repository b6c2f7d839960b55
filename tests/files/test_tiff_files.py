import struct
from pathlib import Path

import numpy as np
import pytest
import tifffile
from file_samples import (
    ICC,
    XMP,
    camera_exif,
    exif_fields,
    is_smoothed,
    noisy,
    plane_by_plane,
    ramp,
    with_noise,
)
from PIL import Image

import patchpca

PLACES = {273, 278, 279, 324, 325, 330, 34665, 34853}


def pages_of(tiff):
    return [one.aspage() for page in tiff.pages for one in (page, *(page.aspage().pages or ()))]


def assert_same_tags(source, target):
    with tifffile.TiffFile(source) as before, tifffile.TiffFile(target) as after:
        assert (after.byteorder, after.is_bigtiff) == (before.byteorder, before.is_bigtiff)
        for old, new in zip(pages_of(before), pages_of(after), strict=True):
            for tag in old.tags:
                if tag.code not in PLACES:
                    kept = [one.astuple()[3] for one in new.tags.getall(tag.code, [])]
                    assert tag.astuple()[3] in kept, tag.name
        series = [
            [(s.shape, s.axes, s.kind, len(s.levels)) for s in t.series] for t in (before, after)
        ]
        assert series[0] == series[1]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byteorder": ">"},
        {"bigtiff": True, "byteorder": ">"},
        {"compression": "lzw", "predictor": True},
        {"compression": "zstd", "tile": (16, 32)},
        {"compression": "packbits", "rowsperstrip": 5},
        {"planarconfig": "separate"},
        {"planarconfig": "separate", "tile": (16, 16), "compression": "zlib"},
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_storage_and_tags_survive(denoise, dtype, options):
    image = noisy(40, 50, 3, dtype=dtype)
    order = (2, 0, 1) if "planarconfig" in options else (0, 1, 2)
    tags = [
        (274, 3, 1, 6),
        (315, 2, 0, "Zoë".encode()),
        (318, 5, 2, (3127, 10000, 329, 1000)),
        (700, 1, len(XMP), XMP),
        (33550, 12, 3, (0.5, 0.5, 0)),
        (65000, 9, 2, (-1, 7)),
    ]
    options |= {"iccprofile": ICC, "resolution": ((1000, 3), (72, 1)), "resolutionunit": 3}
    options |= {"description": "a note", "datetime": "2020:01:02 03:04:05", "extratags": tags}
    tifffile.imwrite("a.tif", image.transpose(order), photometric="rgb", **options)
    denoise("a.tif", "b.tif")
    assert_same_tags("a.tif", "b.tif")
    np.testing.assert_array_equal(
        tifffile.imread("b.tif"), patchpca.denoise(image).transpose(order)
    )


@pytest.mark.parametrize("big", [False, True])
def test_exif_directories_survive(denoise, big):
    Image.fromarray(noisy(32, 32, 3)).save("a.tif", exif=camera_exif(1), big_tiff=big)
    denoise("a.tif", "b.tif")
    with Image.open("a.tif") as before, Image.open("b.tif") as after:
        assert exif_fields(after) == exif_fields(before)
        assert exif_fields(after)[3][1] == "N"


@pytest.mark.parametrize(
    "options",
    [{}, {"truncate": True}, {"compression": "zlib"}, {"byteorder": ">", "truncate": True}],
    ids=str,
)
def test_imagej_hyperstack(denoise, options):
    stack = noisy(2, 2, 3, 32, 40, dtype=np.uint16)
    labels = [f"µ {i}" for i in range(12)]
    metadata = {"axes": "TZCYX", "spacing": 0.4, "unit": "um", "Labels": labels, "Info": "lens"}
    tifffile.imwrite("a.tif", stack, imagej=True, metadata=metadata, resolution=(4, 4), **options)
    denoise("a.tif", "b.tif")
    denoise("a.tif", "b.npy")
    assert_same_tags("a.tif", "b.tif")
    with tifffile.TiffFile("b.tif") as result:
        assert result.imagej_metadata["Labels"] == labels
        assert "compression" in options or result.series[0].dataoffset  # as ImageJ reads it
        np.testing.assert_array_equal(result.asarray(), plane_by_plane(stack))
    np.testing.assert_array_equal(np.load("b.npy"), plane_by_plane(stack))


def test_imagej_lookup_table_stays_a_lookup_table(denoise):
    stack, green = noisy(2, 32, 32), np.outer([0, 256, 0], np.arange(256)).astype(np.uint16)
    tifffile.imwrite("a.tif", stack, imagej=True, colormap=green)
    denoise("a.tif", "b.tif")
    assert_same_tags("a.tif", "b.tif")
    np.testing.assert_array_equal(tifffile.imread("b.tif"), plane_by_plane(stack))


def test_ome_series_and_pyramid(denoise, refuse):
    stack, photo = noisy(3, 64, 64, dtype=np.uint16), noisy(30, 20, 3)
    with tifffile.TiffWriter("a.ome.tif") as writer:
        metadata = {"axes": "CYX", "PhysicalSizeX": 0.1, "Channel": {"Name": ["α", "β", "γ"]}}
        options = {"photometric": "minisblack", "tile": (32, 32)}
        writer.write(stack, subifds=1, metadata=metadata, **options)
        writer.write(stack[:, ::2, ::2], subfiletype=1, **options)
        writer.write(photo)
    denoise("a.ome.tif", "b.ome.tif")
    assert_same_tags("a.ome.tif", "b.ome.tif")
    with tifffile.TiffFile("b.ome.tif") as result:
        full, half = (level.asarray() for level in result.series[0].levels)
        np.testing.assert_array_equal(full, plane_by_plane(stack))
        np.testing.assert_array_equal(half, plane_by_plane(stack[:, ::2, ::2]))
        np.testing.assert_array_equal(result.series[1].asarray(), patchpca.denoise(photo))
    assert "different sizes" in refuse("a.ome.tif", "b.npy")


def test_ome_xml_points_at_the_new_file(denoise):
    xml = '<OME><TiffData><UUID FileName="a &amp; b.tif">urn:uuid:1</UUID></TiffData></OME>'
    tifffile.imwrite("a & b.tif", noisy(16, 16), description=xml, metadata=None)
    denoise("a & b.tif", "c.tif")
    assert tifffile.tiffcomment("c.tif") == xml.replace("a &amp; b", "c")


def test_pages_of_different_sizes_and_kinds(denoise):
    pages = [noisy(40, 30), noisy(20, 50, 3, dtype=np.uint16), noisy(33, 33, dtype=np.float64)]
    with tifffile.TiffWriter("a.tif") as writer:
        for index, page in enumerate(pages):
            writer.write(
                page, description=f"page {index}", metadata=None, resolution=(index + 1, 9)
            )
    denoise("a.tif", "b.tif")
    assert_same_tags("a.tif", "b.tif")
    for index, page in enumerate(pages):
        np.testing.assert_array_equal(tifffile.imread("b.tif", key=index), patchpca.denoise(page))


@pytest.mark.parametrize(
    "options", [{"truncate": True}, {"volumetric": True, "tile": (2, 16, 16)}, {}], ids=str
)
def test_stacks_as_tifffile_stores_them(denoise, options):
    stack = noisy(6, 32, 32, dtype=np.int16)
    tifffile.imwrite("a.tif", stack, **options)
    for name in ("b.tif", "b.npy"):
        denoise("a.tif", name)
    assert_same_tags("a.tif", "b.tif")
    np.testing.assert_array_equal(tifffile.imread("b.tif"), plane_by_plane(stack))
    np.testing.assert_array_equal(np.load("b.npy"), plane_by_plane(stack))


@pytest.mark.parametrize(
    ("photometric", "extras", "colors"),
    [
        ("minisblack", [0, 0], 0),
        ("minisblack", [2], 0),
        ("minisblack", [0, 2, 0], 0),
        ("rgb", [2], 3),
        ("rgb", [0, 0, 2], 3),
        ("separated", [2], 3),
    ],
)
def test_tags_say_what_is_colour_and_alpha(denoise, photometric, extras, colors):
    count = {"minisblack": 1, "rgb": 3, "separated": 4}[photometric]
    image = noisy(32, 32, count + len(extras))
    tifffile.imwrite("a.tif", image, photometric=photometric, extrasamples=extras, planarconfig=1)
    denoise("a.tif", "b.tif")
    expected = np.dstack([patchpca.denoise(plane) for plane in image.transpose(2, 0, 1)])
    if colors:
        expected[..., :3] = patchpca.denoise(image[..., :3])
    alpha = [count + index for index, extra in enumerate(extras) if extra]
    expected[..., alpha] = image[..., alpha]
    assert_same_tags("a.tif", "b.tif")
    np.testing.assert_array_equal(tifffile.imread("b.tif"), expected)


def test_pages_that_differ_only_in_their_strips(denoise):
    with tifffile.TiffWriter("a.tif") as writer:
        for rows, page in zip((4, 8), noisy(2, 32, 32), strict=True):
            writer.write(page, rowsperstrip=rows, compression="zlib", metadata=None)
    denoise("a.tif", "b.tif")
    np.testing.assert_array_equal(tifffile.imread("b.tif"), plane_by_plane(noisy(2, 32, 32)))


@pytest.mark.parametrize("colors", [1, 3])
def test_noise_is_not_measured_under_transparent_pixels(denoise, colors):
    image = noisy(96, 96, colors + 1)
    image[:, 32:] = np.random.default_rng(0).integers(126, 130, (96, 64, colors + 1))
    image[:, 32:, -1] = 0
    photometric = "rgb" if colors == 3 else "minisblack"
    tifffile.imwrite("a.tif", image, photometric=photometric, extrasamples=["unassalpha"])
    level = float(denoise("a.tif", "b.tif").out.split("noise ")[1].split(",")[0])
    assert level == pytest.approx(
        patchpca.estimate_noise(image, color=True).sigma if colors == 3 else 10.2, 0.1
    )


def test_premultiplied_colour_stays_within_alpha(denoise):
    image = noisy(32, 32, 4)
    image[..., :3] = np.minimum(image[..., :3], image[..., 3:])
    tifffile.imwrite("a.tif", image, extrasamples=["assocalpha"])
    denoise("a.tif", "b.tif")
    result = tifffile.imread("b.tif")
    assert (result[..., :3] <= image[..., 3:]).all() and (result != image).any()


@pytest.mark.parametrize(
    ("mode", "compression"), [("P", "tiff_lzw"), ("PA", None), ("1", "group4"), ("1", None)]
)
def test_palette_and_bilevel_come_out_as_8_bit(denoise, mode, compression):
    image = Image.fromarray(noisy(30, 37, 3))
    image = image.quantize(20).convert(mode) if "P" in mode else image.convert(mode)
    image.save("a.tif", compression=compression)
    denoise("a.tif", "b.tif", "--strength", 0)
    expected = image.convert({"P": "RGB", "PA": "RGBA", "1": "L"}[mode])
    np.testing.assert_array_equal(tifffile.imread("b.tif"), expected, strict=True)


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_min_is_white_looks_the_same(denoise, bits):
    values = np.random.default_rng(0).integers(0, 2**bits, (16, 24), np.uint8)
    tifffile.imwrite(
        "a.tif", values > 0 if bits == 1 else values, photometric="miniswhite", bitspersample=bits
    )
    for name in ("b.tif", "b.png"):
        denoise("a.tif", name, "--strength", 0)
        with Image.open(name) as result:
            np.testing.assert_array_equal(result, 255 - values * (255 // (2**bits - 1)))


def test_twelve_bit_samples_do_not_wrap(denoise):
    image = np.random.default_rng(0).normal(4050, 60, (48, 48)).clip(0, 4095).astype(np.uint16)
    image[:, 20:24] = 0
    tifffile.imwrite("a.tif", image, bitspersample=12)
    denoise("a.tif", "b.tif", "--sigma", 200)
    assert_same_tags("a.tif", "b.tif")
    np.testing.assert_array_equal(
        tifffile.imread("b.tif"), patchpca.denoise(image, 200).clip(0, 4095)
    )


@pytest.mark.parametrize("shape", [(64, 64), (64, 64, 3)])
def test_jpeg_compressed(denoise, shape):
    clean = 255 * ramp(*shape)
    image = with_noise(clean, 5, np.uint8)
    tifffile.imwrite("a.tif", image, compression="jpeg", compressionargs={"level": 99})
    denoise("a.tif", "b.tif", "--sigma", 5)
    assert is_smoothed(tifffile.imread("b.tif"), tifffile.imread("a.tif"), clean)
    with Image.open("b.tif") as result:
        assert is_smoothed(result, tifffile.imread("a.tif"), clean)


def test_lab_near_grey_stays_near_grey(denoise):
    clean = 100 * ramp(48, 48, 3) - [-20, 50, 50]  # a and b cross zero
    signed = with_noise(clean, 5, np.int8)
    tifffile.imwrite("a.tif", signed.view(np.uint8), photometric="cielab")
    denoise("a.tif", "b.tif")
    assert is_smoothed(
        tifffile.imread("b.tif").view(np.int8)[..., 1:], signed[..., 1:], clean[..., 1:]
    )


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_missing_pixels_of_a_map_stay_missing(denoise, dtype):
    clean = 1000 * ramp(64, 64)
    heights = with_noise(clean, 20, dtype)
    missing = np.random.default_rng(1).random(heights.shape) < 0.01
    missing[:20, :20] = True
    tifffile.imwrite(
        "a.tif", np.where(missing, dtype(-9999), heights), extratags=[(42113, 2, 0, "-9999")]
    )
    denoise("a.tif", "b.tif", "--sigma", 20)
    result = tifffile.imread("b.tif")
    assert result.dtype == dtype
    np.testing.assert_array_equal(result == -9999, missing)
    assert is_smoothed(result[~missing], heights[~missing], clean[~missing])


def test_transparency_mask_is_copied(denoise):
    mask = noisy(32, 32) > 128
    with tifffile.TiffWriter("a.tif") as writer:
        writer.write(noisy(32, 32, 3), metadata=None)
        writer.write(mask, subfiletype=4, photometric="mask", metadata=None, compression="zlib")
    denoise("a.tif", "b.tif")
    assert_same_tags("a.tif", "b.tif")
    np.testing.assert_array_equal(tifffile.imread("b.tif", key=1), mask)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"imagej": True},
        {"imagej": True, "truncate": True},
        {"truncate": True},
        {"ome": True},
        {"compression": "zlib", "metadata": None},
    ],
    ids=str,
)
def test_stack_cut_anywhere_is_an_error(refuse, options):
    tifffile.imwrite("whole.tif", noisy(5, 16, 16), **options)
    data = Path("whole.tif").read_bytes()
    with tifffile.TiffFile("whole.tif") as tiff:
        last_page = tiff.pages[-1].offset
    for length in [*range(4, len(data) - 40, 97), last_page, last_page + 30]:
        Path("a.tif").write_bytes(data[:length])
        refuse("a.tif", "b.tif", "--sigma", 0)


def test_samples_that_are_no_picture_are_refused_by_name(refuse):
    tifffile.imwrite("a.tif", np.zeros((8, 8), np.complex64))
    assert "complex64" in refuse("a.tif", "b.tif")
    tifffile.imwrite("a.tif", noisy(8, 8), photometric="cfa")
    assert "CFA" in refuse("a.tif", "b.tif")


def test_pointer_to_missing_exif_is_passed_over(denoise):
    tifffile.imwrite("a.tif", noisy(16, 16), extratags=[(65000, 4, 1, 10**6)])
    data = Path("a.tif").read_bytes()
    Path("a.tif").write_bytes(
        data.replace(struct.pack("<2H", 65000, 4), struct.pack("<2H", 34665, 4))
    )
    denoise("a.tif", "b.tif")
    np.testing.assert_array_equal(tifffile.imread("b.tif"), patchpca.denoise(noisy(16, 16)))


def test_plane_that_kept_its_stacks_description(denoise):
    image = noisy(32, 32)
    tifffile.imwrite(
        "a.tif", image, description="ImageJ=1.54f\nimages=50\nslices=50\n", metadata=None
    )
    denoise("a.tif", "b.tif")
    np.testing.assert_array_equal(tifffile.imread("b.tif", key=0), patchpca.denoise(image))


def test_ycbcr_keeps_its_coefficients_and_range(denoise):
    coefficients = (529, 5, 3, (2126, 10000, 7152, 10000, 722, 10000))
    video_range = (532, 5, 6, (16, 1, 235, 1, 128, 1, 240, 1, 128, 1, 240, 1))
    tags = [coefficients, video_range]
    tifffile.imwrite("a.tif", noisy(24, 24, 3), photometric="ycbcr", extratags=tags)
    denoise("a.tif", "b.tif")
    assert_same_tags("a.tif", "b.tif")
