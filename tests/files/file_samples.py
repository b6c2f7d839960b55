"""Pixels and metadata to put in files."""

import signal
import struct
import threading
import zlib

import numpy as np
from PIL import Image, ImageCms
from PIL.TiffImagePlugin import IFDRational

import patchpca

ICC = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
XMP = '<x:xmpmeta xmlns:x="adobe:ns:meta/">Zoë</x:xmpmeta>'.encode()


def noisy(*shape, dtype=np.uint8, seed=0):
    """A flat image with noise of 4% of the range."""
    white = 1 if np.dtype(dtype).kind == "f" else np.iinfo(dtype).max
    return (np.random.default_rng(seed).normal(0.5, 0.04, shape) * white).astype(dtype)


def press_ctrl_c():
    """From any thread. Where signals can wake the main thread from a wait, this one does."""
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    else:
        signal.raise_signal(signal.SIGINT)


def plane_by_plane(stack):
    return patchpca.denoise(stack, channel_axis=None)


def ramp(height, width, *samples):
    """Values from 0.2 to 0.8 that change along every axis, so that no flip leaves them alike."""
    rows, columns = np.linspace(0, 0.25, height), np.linspace(0, 0.2, width)
    plane = 0.2 + np.add.outer(rows, columns)
    return np.add.outer(plane, np.linspace(0, 0.15, *samples)) if samples else plane


def with_noise(clean, sigma, dtype):
    return np.random.default_rng(0).normal(clean, sigma).round().astype(dtype)


def is_smoothed(after, before, clean):
    """Whether `after` is at most half as far from `clean` as `before` is."""
    after, before = np.asarray(after, float), np.asarray(before, float)
    assert after.shape == before.shape == clean.shape
    allowed = np.mean((before - clean) ** 2) / 4
    assert clean.var() > 4 * allowed, "a constant image would pass"
    return np.mean((after - clean) ** 2) < allowed


def camera_exif(orientation=6):
    exif = Image.Exif()
    exif.update({271: "Maker", 272: "Model 7", 274: orientation})
    exif[0x8769] = {33434: IFDRational(1, 250), 36867: "2024:05:06 07:08:09", 37500: b"notes\0\1\2"}
    exif[0x8825] = {1: "N", 2: (IFDRational(48), IFDRational(8), IFDRational(1234, 100))}
    return exif.tobytes()


def exif_fields(image):
    exif = image.getexif()
    return exif.get(271), exif.get(272), dict(exif.get_ifd(0x8769)), dict(exif.get_ifd(0x8825))


def png_bytes(chunks):
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        for kind, body in chunks
    )


def png_chunks(data):
    position, chunks = 8, []
    while position < len(data):
        length, kind = struct.unpack_from(">I4s", data, position)
        chunks.append((kind, data[position + 8 : position + 8 + length]))
        position += length + 12
    return chunks


def raw_png(samples, color_type, depth, interlaced=False, before=(), after=()):
    """A PNG of any of the standard's kinds, of which libraries write only some."""
    adam7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2)]
    rows = b""
    for top, left, down, across in [*adam7, (1, 0, 2, 1)] if interlaced else [(0, 0, 1, 1)]:
        for row in samples[top::down, left::across]:
            if row.size:
                bits = (row.reshape(-1, 1) >> np.arange(depth)[::-1]) & 1
                rows += b"\0" + np.packbits(bits.astype(np.uint8)).tobytes()
    height, width = samples.shape[:2]
    header = struct.pack(">2I5B", width, height, depth, color_type, 0, 0, interlaced)
    pixels = (b"IDAT", zlib.compress(rows))
    return png_bytes([(b"IHDR", header), *before, pixels, *after, (b"IEND", b"")])
