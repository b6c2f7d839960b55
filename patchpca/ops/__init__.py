"""The two fused operators, registered with torch as `patchpca::stencil` and `patchpca::shrink`."""

from patchpca.ops.filtering import stencil
from patchpca.ops.shrinking import shrink
from patchpca.rules import AdaptiveRule, FixedRule

__all__ = ["AdaptiveRule", "FixedRule", "shrink", "stencil"]
