"""The two fused operators, registered with torch as `patchpca::stencil` and `patchpca::shrink`."""

from patchpca.ops.shrink_op import shrink
from patchpca.ops.stencil_op import stencil
from patchpca.rules import DenseRule, FixedRule, SeparableRule

AdaptiveRule = DenseRule  # its name in earlier releases

__all__ = ["AdaptiveRule", "DenseRule", "FixedRule", "SeparableRule", "shrink", "stencil"]
