"""Pictures that cannot be read, and what to do with each instead."""

import re
from contextlib import suppress
from pathlib import Path

_RAW = (
    "it is camera raw data, which has to be developed first: export a 16-bit TIFF from a raw "
    "converter such as darktable, and denoise that"
)
_RAW_EXTENSIONS = (
    "3fr ari arw bay cr2 cr3 crw dcr dng erf fff gpr iiq k25 kdc mef mos mrw nef nrw orf ori pef "
    "raf raw rw2 rwl sr2 srf srw x3f"
)
# By the format's name, its extensions and the format that would hold it.
_OTHERS = {
    "JPEG XL": ("jxl", "PNG"),
    "JPEG 2000": ("jp2 j2k jpf jpx", "TIFF"),
    "JPEG XR": ("jxr wdp", "TIFF"),
    "GIF": ("gif", "PNG"),
    "BMP": ("bmp dib", "PNG"),
    "Netpbm": ("pbm pgm ppm pnm pam pfm", "TIFF"),
    "Targa": ("tga", "PNG"),
    "QOI": ("qoi", "PNG"),
    "Photoshop": ("psd psb", "TIFF"),
    "GIMP": ("xcf", "TIFF"),
    "OpenEXR": ("exr", "TIFF"),
    "Radiance": ("hdr", "TIFF"),
    "DPX": ("dpx", "TIFF"),
    "DICOM": ("dcm", "TIFF or .npy"),
    "Gatan": ("dm3 dm4", "TIFF or .npy"),
    "Zeiss": ("czi zvi", "OME-TIFF"),
    "Nikon ND2": ("nd2", "OME-TIFF"),
    "Leica": ("lif lof", "OME-TIFF"),
    "Olympus": ("oib oif oir vsi", "OME-TIFF"),
    "Imaris": ("ims", "OME-TIFF"),
    "DeltaVision": ("dv", "OME-TIFF"),
}
_SIGNATURES = {rb"\xff\x0a|....JXL ": "JPEG XL"}
_PAIR = (".hdr", ".img")
_MRC, _MRC_MARK_END = (".mrc", ".mrcs", ".rec", ".st", ".ali"), 212
_OTHER_VIDEOS = (".mpg", ".mpeg", ".vob", ".mxf", ".wmv", ".flv", ".ogv")


def _convert(format: str, into: str) -> str:
    return f"it is a {format} file, which cannot be read: convert it to {into} first"


_ADVICE = dict.fromkeys(_RAW_EXTENSIONS.split(), _RAW) | {
    extension: _convert(format, into)
    for format, (extensions, into) in _OTHERS.items()
    for extension in extensions.split()
}


def advice_for_name(path: Path) -> str | None:
    """What to do with `path`, if its name says that it is a picture of another format."""
    return _ADVICE.get(path.suffix[1:].lower())


def explain(path: Path, start: bytes) -> str:
    """Why a file that begins with `start` cannot be read."""
    from PIL import Image

    for signature, format in _SIGNATURES.items():
        if re.match(signature, start, re.DOTALL):
            return _convert(format, _OTHERS[format][1])
    if path.suffix in _PAIR and all(path.with_suffix(suffix).exists() for suffix in _PAIR):
        return "it is half of a .hdr/.img pair, which cannot be read: convert it to .nii first"
    if advice := advice_for_name(path):
        return advice
    if path.suffix.lower() in _MRC and len(start) > _MRC_MARK_END:
        return "it is damaged, or an MRC file of the old kind that has no 'MAP' in its header"
    if path.suffix.lower() in _OTHER_VIDEOS:
        return "this kind of video cannot be read: copy its streams into a .mkv file first"
    with suppress(Exception), Image.open(path) as image:  # its parsers raise all kinds
        return _convert(str(image.format), "PNG or TIFF")
    return "it is truncated, damaged or not an image" if start else "it is empty or truncated"
