"""The gain rules: what `shrink` does to each patch. Each has a file here."""

from patchpca.rules.base import Rule
from patchpca.rules.dense import DenseRule
from patchpca.rules.fixed import FixedRule
from patchpca.rules.separable import SeparableRule

RULES: dict[str, type[Rule]] = {rule.name: rule for rule in (FixedRule, DenseRule, SeparableRule)}

__all__ = ["RULES", "DenseRule", "FixedRule", "Rule", "SeparableRule"]
