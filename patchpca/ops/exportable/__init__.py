"""The operators in ordinary torch, for `torch.jit.trace` and `torch.onnx.export` to record.

A graph cannot hold our kernels, and keeps only the branches that its example took. So nothing here
is cached, and nothing branches on a value, on the batch or on the size of the image. Those sizes
are 0-d tensors under `torch.jit.trace` and symbols under `torch.export`, not Python's integers.
"""

from patchpca.ops.exportable.filters import prior_filter, stencil
from patchpca.ops.exportable.patches import shrink
from patchpca.ops.exportable.resampling import enlarged, reduced

__all__ = ["enlarged", "prior_filter", "reduced", "shrink", "stencil"]
