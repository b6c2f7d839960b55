"""TIFFs in which a microscope's software keeps more than the tags say."""

import struct
from pathlib import Path

import numpy as np
import pytest
import tifffile
from file_samples import noisy, plane_by_plane

import patchpca
from patchpca.files.formats import npy
from patchpca.files.formats.tiff import reader


def append(name, data):
    offset = Path(name).stat().st_size
    with Path(name).open("ab") as file:
        file.write(data)
    return offset


def point(name, code, offset):
    """Make the first page's tag `code` point at `offset`."""
    with tifffile.TiffFile(name, is_lsm=False) as tiff:
        entry = tiff.pages.first.tags[code].offset
    with Path(name).open("r+b") as file:
        file.seek(entry + 8)
        file.write(struct.pack("<I", offset))


def metamorph(name, stack, **options):
    """One directory, whose UIC2 tag counts the planes, and whose UIC1 tag points at the rest."""
    tags = [(33628, 4, 2, (0,) * 2), (33629, 5, len(stack), (1,) * 2 * len(stack))]
    options |= {"metadata": None, "extratags": tags, "rowsperstrip": 8}
    tifffile.imwrite(name, stack[0], **options)
    append(name, stack[1:].tobytes())
    x, y = (append(name, struct.pack("<2I", size, 1000)) for size in (161, 322))
    point(name, 33628, append(name, struct.pack("<4I", 4, x, 5, y)))
    point(name, 33629, append(name, struct.pack("<6I", 1, 2, 2460000, 0, 2460000, 0) * len(stack)))


def zeiss(name, stack, **options):
    """(Z, C, Y, X) as pages that claim to be RGB, each followed by an 8-bit thumbnail."""
    info = np.zeros(1, np.dtype(tifffile.TIFF.CZ_LSMINFO))
    info["MagicNumber"], info["StructureSize"], info["DimensionTime"] = 0x0400494C, info.nbytes, 1
    for axis, size in zip(("Z", "Channels", "Y", "X"), stack.shape, strict=True):
        info[f"Dimension{axis}"] = size
    common = {"photometric": "rgb", "planarconfig": "separate", "metadata": None}
    with tifffile.TiffWriter(name) as writer:
        for index, page in enumerate(stack):
            tags = [(34412, 1, info.nbytes, info.tobytes())] * (index == 0)
            writer.write(page, extratags=tags, rowsperstrip=page.shape[1], **common, **options)
            writer.write(noisy(3, 16, 16, seed=index), subfiletype=1, **common)
    times = struct.pack("<2i3d", 32, 3, 0.5, 1.5, 2.5)
    info["VoxelSizeX"], info["OffsetTimeStamps"] = 2e-7, append(name, times)
    point(name, 34412, append(name, info.tobytes()))


def olympus(name, image, **options):
    tifffile.imwrite(name, image, metadata=None, extratags=[(33560, 4, 1, 8)], **options)
    calibration = append(name, struct.pack("<10xhdd8xd2x34s32s", -6, 0.25, 0.5, 40, b"DP74", b""))
    header = struct.pack("<4s6x5h6x32sH", b"SIS0", 1, 2, 3, 4, 120, b"leaf", 1)
    point(name, 33560, append(name, header + struct.pack("<2hI", 1, 1, calibration)))


@pytest.mark.parametrize("planes", [1, 5])
def test_metamorph_stack_keeps_its_planes_and_calibration(denoise, planes):
    stack = noisy(planes, 32, 40, dtype=np.uint16)
    metamorph("a.stk", stack)
    denoise("a.stk", "b.npy")
    assert ("5 images" in denoise("a.stk", "a.stk", "--overwrite").out) == (planes == 5)
    with tifffile.TiffFile("a.stk") as result:
        assert result.stk_metadata["XCalibration"] == 0.161
        assert result.stk_metadata["ZDistance"].tolist() == [0.5] * planes
        np.testing.assert_array_equal(result.asarray(), plane_by_plane(stack).squeeze())
    np.testing.assert_array_equal(np.load("b.npy"), plane_by_plane(stack).squeeze())


def test_metamorph_stack_that_cannot_be_read_whole_is_refused(refuse):
    metamorph("a.stk", noisy(3, 32, 40), compression="lzw")
    assert "compressed MetaMorph" in refuse("a.stk", "a.stk", "--overwrite")


@pytest.mark.parametrize("options", [{}, {"compression": "lzw", "predictor": True}], ids=str)
@pytest.mark.parametrize("channels", [3, 4])
def test_zeiss_stack_keeps_its_channels_apart_and_its_metadata(denoise, channels, options):
    stack = noisy(3, channels, 32, 40, dtype=np.uint16)
    zeiss("a.lsm", stack, **options)
    assert f"{channels} separate channels, 3 images\n" in denoise("a.lsm", "b.lsm").out
    denoise("a.lsm", "b.npy")
    with tifffile.TiffFile("b.lsm") as result:
        assert result.lsm_metadata["VoxelSizeX"] == 2e-7
        assert result.lsm_metadata["TimeStamps"].tolist() == [0.5, 1.5, 2.5]
        assert result.series[0].axes == "ZCYX"
        np.testing.assert_array_equal(result.asarray(), plane_by_plane(stack))
        thumbnail = patchpca.denoise(noisy(3, 16, 16), channel_axis=0)
        np.testing.assert_array_equal(result.asarray(series=1)[0], thumbnail)
    np.testing.assert_array_equal(np.load("b.npy"), plane_by_plane(stack))


GREEN = np.outer([0, 256, 0], np.arange(256)).astype(np.uint16)


@pytest.mark.parametrize(
    "options",
    [{}, {"colormap": GREEN}, {"compression": "zlib", "rowsperstrip": 7}, {"tile": (16, 16)}],
    ids=["plain", "lookup table", "compressed", "tiled"],
)
def test_olympus_image_keeps_its_calibration(denoise, options):
    olympus("a.tif", noisy(32, 40), **options)
    denoise("a.tif", "b.tif")
    with tifffile.TiffFile("a.tif") as source, tifffile.TiffFile("b.tif") as result:
        assert result.sis_metadata == source.sis_metadata
        assert result.sis_metadata["pixelsizex"] == 0.25e-6
        np.testing.assert_array_equal(result.asarray().squeeze(), patchpca.denoise(noisy(32, 40)))


def test_metadata_that_cannot_be_kept_is_a_refusal(denoise, refuse):
    olympus("a.tif", noisy(32, 40), compression="jpeg")
    assert "would be lost" in refuse("a.tif", "b.tif")
    denoise("a.tif", "b.png")


def test_only_the_pixels_of_an_uncompressed_file_change(denoise):
    tifffile.imwrite("a.tif", noisy(5, 32, 40))
    append("a.tif", b"an index that no tag points to")
    denoise("a.tif", "b.tif")
    expected = Path("a.tif").read_bytes()
    expected = expected.replace(
        noisy(5, 32, 40).tobytes(), plane_by_plane(noisy(5, 32, 40)).tobytes()
    )
    assert Path("b.tif").read_bytes() == expected


def test_output_that_lacks_planes_replaces_nothing(refuse, monkeypatch):
    np.save("a.npy", noisy(5, 16, 16))
    monkeypatch.setattr(npy, "write", lambda path, document: np.save(path, noisy(4, 16, 16)))
    assert "was not kept" in refuse("a.npy", "a.npy", "--overwrite", "--axes", "ZYX")


def test_planes_that_the_reader_overlooks_are_not_lost(refuse, monkeypatch):
    metamorph("a.stk", noisy(5, 16, 16))
    monkeypatch.setattr(reader, "_planes_without_pages", lambda *_: {})
    monkeypatch.setattr("patchpca.files.formats.tiff.writer._is_patched", lambda _: False)
    monkeypatch.setattr("patchpca.files.formats.tiff.writer.STORAGE_TAGS", range(254, 40000))
    assert "series differ" in refuse("a.stk", "a.stk", "--overwrite")


def ome_set(folder, companion=False, **options):
    names, stack = ["c0.ome.tif", "c1.ome.tif"], noisy(2, 32, 40)
    start = '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"'
    image = (
        '<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYCZT" Type="uint8" '
        'SizeX="40" SizeY="32" SizeC="2" SizeZ="1" SizeT="1">'
    )
    for c, name in enumerate(names):
        image += f'<TiffData FirstC="{c}" IFD="0" PlaneCount="1">'
        image += f'<UUID FileName="{name}">urn:uuid:{c}</UUID></TiffData>'
    image += "</Pixels></Image>"
    Path(folder).mkdir()
    if companion:
        Path(folder, "set.companion.ome").write_text(f'{start} UUID="urn:uuid:9">{image}</OME>')
        image = '<BinaryOnly MetadataFile="set.companion.ome" UUID="urn:uuid:9"/>'
    for c, name in enumerate(names):
        xml = f'{start} UUID="urn:uuid:{c}">{image}</OME>'
        tifffile.imwrite(Path(folder, name), stack[c], description=xml, metadata=None, **options)
    return stack


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("companion", [False, True])
def test_member_of_an_ome_set_never_points_at_noisy_files(denoise, refuse, companion, compression):
    stack = ome_set("in", companion, compression=compression)
    assert "whole set into a folder" in refuse("in/c0.ome.tif", "in/clean.ome.tif")
    denoise("in", "out")
    assert {p.name for p in Path("out").iterdir()} == {p.name for p in Path("in").iterdir()}
    members = [tifffile.imread(f"out/c{c}.ome.tif", key=0) for c in range(2)]
    result = members if companion else tifffile.imread("out/c0.ome.tif")
    np.testing.assert_array_equal(result, plane_by_plane(stack))


def test_renamed_ome_file_does_not_point_at_its_first_name(denoise):
    xml = "<OME><TiffData><UUID FileName='first.tif'>urn:uuid:1</UUID></TiffData></OME>"
    tifffile.imwrite("copy.tif", noisy(16, 16), description=xml, metadata=None)
    denoise("copy.tif", "clean copy.tif")
    assert tifffile.tiffcomment("clean copy.tif") == xml.replace("'first.tif'", '"clean copy.tif"')


def test_line_says_that_a_stack_was_read_as_colour(denoise):
    tifffile.imwrite("a.tif", noisy(4, 32, 40), photometric="rgb", planarconfig="separate")
    line = denoise("a.tif", "b.tif").out
    assert "8-bit colour, alpha copied" in line and "--axes" in line
    assert denoise("a.tif", "c.tif", "--axes", "ZYX").out.endswith("8-bit grey, 4 images\n")


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(
    ("shape", "tags", "axes", "options"),
    [
        ((4, 32, 40), {"planarconfig": "separate"}, "ZYX", {"channel_axis": None}),
        ((2, 3, 32, 40), {"planarconfig": "separate"}, "TCYX", {"channel_axis": None}),
        ((32, 40, 4), {}, "YXC", {"color": False}),
        ((32, 40, 3), {}, "YXT", {"color": False}),
        ((3, 32, 40), {"photometric": "minisblack"}, "SYX", {"channel_axis": 0}),
        ((32, 40, 5), {"photometric": "minisblack"}, "YXC", {"channel_axis": -1}),
        ((32, 40, 3), {"photometric": "minisblack", "planarconfig": "contig"}, "YXS", {}),
    ],
)
def test_axes_override_the_tags(denoise, refuse, shape, tags, axes, options, compression):
    array = noisy(*shape)
    tifffile.imwrite("a.tif", array, compression=compression, **{"photometric": "rgb"} | tags)
    for name, load in (("b.tif", tifffile.imread), ("b.npy", np.load)):
        denoise("a.tif", name, "--axes", axes)
        np.testing.assert_array_equal(load(name), patchpca.denoise(array, **options))
    assert "do not fit" in refuse("a.tif", "c.tif", "--axes", "YX")


def test_samples_that_the_description_calls_channels_stay_in_order(denoise):
    array = noisy(3, 32, 40)
    tifffile.imwrite("a.tif", array, photometric="rgb", planarconfig=2, metadata={"axes": "CYX"})
    denoise("a.tif", "b.npy", "--sigma", 0)
    np.testing.assert_array_equal(np.load("b.npy"), array)
