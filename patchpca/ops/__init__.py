"""The two fused operators, registered with torch as `patchpca::stencil` and `patchpca::shrink`."""

from patchpca.ops.shrink_op import shrink
from patchpca.ops.stencil_op import stencil
from patchpca.rules import AdaptiveRule, FixedRule, SeparableRule

__all__ = ["AdaptiveRule", "FixedRule", "SeparableRule", "shrink", "stencil"]
