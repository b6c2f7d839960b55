"""Thumbnails, previews, layers and makers' notes."""

import io
import struct
from pathlib import Path

import numpy as np
import pytest
import tifffile
from file_samples import camera_exif, exif_fields, noisy, png_chunks, ramp, with_noise
from PIL import Image, PngImagePlugin

IMAGE = Image.fromarray(with_noise(255 * ramp(64, 96, 3), 10, np.uint8))
XMP = (
    b"<x:xmpmeta><xmp:Thumbnails>\n<xmpGImg:image>/9j/</xmpGImg:image></xmp:Thumbnails></x:xmpmeta>"
)
NOTE = b"a maker's note, with offsets from the start of the file"


def jpeg(image, **options):
    image.save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


THUMBNAIL = jpeg(IMAGE.reduce(2))


def exif_with_thumbnail():
    exif = bytearray(camera_exif(1)[6:])
    link = 10 + 12 * int.from_bytes(exif[8:10])
    exif[link : link + 4] = len(exif).to_bytes(4)
    entries = struct.pack(">2H2I2H2I", 513, 4, 1, len(exif) + 30, 514, 4, 1, len(THUMBNAIL))
    return b"Exif\0\0" + exif + b"\0\2" + entries + bytes(4) + THUMBNAIL


def resource(number, data):
    return b"8BIM" + struct.pack(">H2xI", number, len(data)) + data + bytes(len(data) % 2)


CAPTION = resource(0x0404, b"caption")
RESOURCES = resource(0x040C, bytes(28) + THUMBNAIL) + CAPTION


def segment(marker, body):
    return struct.pack(">2BH", 0xFF, marker, len(body) + 2) + body


@pytest.mark.parametrize(
    ("source", "target"),
    [("jpg", "jpg"), ("png", "png"), ("webp", "webp"), ("avif", "avif"), ("jpg", "png")],
)
def test_exif_and_xmp_thumbnails_are_dropped(denoise, source, target):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", XMP.decode(), zip=True)
    IMAGE.save(f"a.{source}", exif=exif_with_thumbnail(), xmp=XMP, pnginfo=text)
    denoise(f"a.{source}", f"b.{target}")
    assert THUMBNAIL not in Path(f"b.{target}").read_bytes()
    with Image.open(f"a.{source}") as before, Image.open(f"b.{target}") as after:
        assert exif_fields(after) == exif_fields(before)
        assert after.info["xmp"] == b"<x:xmpmeta></x:xmpmeta>"
        assert (
            len(tifffile.TiffFile(io.BytesIO(after.info["exif"].removeprefix(b"Exif\0\0"))).pages)
            == 1
        )


@pytest.mark.parametrize("zipped", [False, True])
def test_exif_in_a_pngs_text_is_kept_without_its_thumbnail(denoise, zipped):
    exif, keyword, text = exif_with_thumbnail(), "Raw profile type exif", PngImagePlugin.PngInfo()
    text.add_text(keyword, f"\nexif\n{len(exif):8}\n{exif.hex()}\n", zip=zipped)
    IMAGE.save("a.png", pnginfo=text)
    for target in ("b.jpg", "b.png"):
        denoise("a.png", target)
        with Image.open("a.png") as before, Image.open(target) as after:
            assert before.getexif() and exif_fields(after) == exif_fields(before)
    length, digits = after.info[keyword].split("\n", 3)[2:]
    assert int(length) == len(bytes.fromhex(digits)) and THUMBNAIL not in bytes.fromhex(digits)


def test_other_thumbnails_of_a_jpeg_are_dropped(denoise):
    jfif = segment(0xE0, b"JFIF\0\1\2\1\0\x48\0\x48\2\1" + b"pixels")
    extra = segment(0xE0, b"JFXX\0\x10" + THUMBNAIL) + segment(0xED, b"Photoshop 3.0\0" + RESOURCES)
    Path("a.jpg").write_bytes(b"\xff\xd8" + jfif + extra + jpeg(IMAGE)[20:])
    denoise("a.jpg", "b.jpg")
    with Image.open("b.jpg") as result:
        kept = [b"JFIF\0\1\2\1\0\x48\0\x48\0\0", b"Photoshop 3.0\0" + CAPTION]
        assert [body for _, body in result.applist] == kept


def test_cameras_large_preview_is_renewed(denoise):
    IMAGE.save("a.jpg", "MPO", append_images=[Image.fromarray(noisy(32, 48, 3))], quality=95)
    with Image.open("a.jpg") as image:
        entry = image.mpinfo[0xB002][1]
    place = struct.pack("<2I", entry["Size"], entry["DataOffset"])
    as_preview = Path("a.jpg").read_bytes().replace(bytes(4) + place, b"\1\0\1\0" + place)
    Path("a.jpg").write_bytes(as_preview + b"ftyp a film")
    assert "attached pictures or film copied" in denoise("a.jpg", "b.jpg", "--sigma", 10).out
    assert Path("b.jpg").read_bytes().endswith(b"\xff\xd9ftyp a film")
    with Image.open("b.jpg") as result:
        result.seek(1)
        assert np.abs(np.asarray(result) - 255 * ramp(32, 48, 3)).mean() < 3
    assert "attached pictures or film left out" in denoise("a.jpg", "b.png").out


@pytest.mark.parametrize("compression", [None, "lzw"])
def test_photoshop_tiff(denoise, refuse, compression):
    tags = [(34377, 1, len(RESOURCES), RESOURCES), (700, 1, len(XMP), XMP)]
    layers = [(37724, 7, 12, b"noisy layers")]
    for name, extratags in (("flat.tif", tags), ("layers.tif", tags + layers)):
        tifffile.imwrite(name, np.asarray(IMAGE), extratags=extratags, compression=compression)
        line = denoise(name, "b.tif", "--overwrite").out
        assert ("Photoshop layers left out" in line) == (name == "layers.tif")
        data = Path("b.tif").read_bytes()
        assert CAPTION in data and THUMBNAIL not in data and b"noisy layers" not in data
        with tifffile.TiffFile("b.tif") as result:
            assert result.pages[0].tags[700].value == b"<x:xmpmeta></x:xmpmeta>"
    assert "would lose its Photoshop layers" in refuse("layers.tif", "layers.tif", "--overwrite")


def test_exif_thumbnail_after_a_tiffs_page_is_dropped(denoise):
    IMAGE.save("a.tif")
    with tifffile.TiffFile("a.tif") as tiff:
        link = tiff.pages.next_page_offset
    data = bytearray(Path("a.tif").read_bytes())
    data[link : link + 4] = len(data).to_bytes(4, "little")
    values = {259: 6, 513: len(data) + 42, 514: len(THUMBNAIL)}
    entries = b"".join(struct.pack("<2H2I", code, 4, 1, value) for code, value in values.items())
    Path("a.tif").write_bytes(data + b"\3\0" + entries + bytes(4) + THUMBNAIL)
    denoise("a.tif", "b.tif")
    with tifffile.TiffFile("b.tif") as result:
        assert [page.shape for page in result.pages] == [(64, 96, 3)]


@pytest.mark.parametrize("order", "<>")
def test_makers_note_stays_at_its_offset(denoise, order):
    exif = Image.Exif()
    exif.endian = order
    exif.update({271: "Maker" * 20, 0x8769: {36867: "2024:05:06 07:08:09", 37500: NOTE}})
    stored = exif.tobytes()[6:]
    IMAGE.save("a.png", exif=stored, dpi=(300, 300))
    for source, target in (("a.png", "b.tif"), ("b.tif", "c.tif"), ("c.tif", "d.png")):
        denoise(source, target, "--strength", 0)
        data = Path(target).read_bytes()
        data = dict(png_chunks(data))[b"eXIf"] if target == "d.png" else data
        assert (data[:2], data.index(NOTE)) == (stored[:2], stored.index(NOTE))
    with Image.open("d.png") as result:
        np.testing.assert_array_equal(result, IMAGE)
