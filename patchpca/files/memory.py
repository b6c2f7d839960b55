"""Keeping a long stream's memory near what it really holds."""

import ctypes
import platform


def return_free_memory() -> None:
    """glibc keeps the gaps between arrays of different lifetimes, and they fill half its heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
