"""Image files: finding them, reading them with their metadata, and writing them safely."""

from patchpca.files.finding import find_images
from patchpca.files.tensors import read_picture, read_pictures, write_picture

__all__ = ["find_images", "read_picture", "read_pictures", "write_picture"]
