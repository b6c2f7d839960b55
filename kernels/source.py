"""Reading the extended image through its lists of source rows and columns."""

import triton
import triton.language as tl


@triton.jit
def source_offset(
    indices: tl.tensor, position: tl.tensor, count: tl.tensor, size: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    """The memory offset of an extended row or column, or −1 if it reads as zero."""
    index = tl.load(indices + position, (position >= 0) & (position < count), other=-1)
    return tl.where((index >= 0) & (index < size), index.to(tl.int64) * stride, -1)
