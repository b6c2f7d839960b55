from patchpca.files.formats.tiff.reader import read
from patchpca.files.formats.tiff.writer import write

__all__ = ["read", "write"]
