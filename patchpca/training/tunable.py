"""A fitted model that a user's own optimiser can move."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from patchpca.models import storage
from patchpca.models.adaptive import AdaptivePatchPCA
from patchpca.models.cascade import Pass
from patchpca.rules import SeparableRule

# These differ in size and in effect. With these factors, one learning rate suits them all.
_PACES = {
    "analysis": 0.1,
    "synthesis": 0.1,
    "profile": 4,
    "pool": 4,
    "hidden": 0.25,
    "hidden_bias": 1,
    "head": 0.25,
    "head_bias": 1,
    "feedback": 1,
}


class TunableModel(AdaptivePatchPCA):
    """What `AdaptivePatchPCA.trainable` returns.

    The buffers hold the weights that it starts from, and the parameters are changes to those. So
    they start at zero, and weight decay draws the model back to its start. Any values give a rule
    that keeps its constraints and its ties. The colour axes and the `context` do not change.
    """

    def __init__(self, passes: Sequence[Pass], backend: str = "auto") -> None:
        super().__init__(passes, backend)
        self.changes = nn.ModuleList()
        for index, (_, rule, feedback, _) in enumerate(super().passes()):
            if not isinstance(rule, SeparableRule):
                raise TypeError(
                    "a model from a file of format 1 cannot be trained: start from a shipped "
                    "model, or from one that AdaptivePatchPCA.fit made"
                )
            groups = rule.groups()
            self.register_buffer(f"groups_{index}", groups)
            count = int(groups.max()) + 1
            like = vars(rule) | {"pool": rule.pool[:count], "head": rule.head[:, :count]}
            like["feedback"] = feedback
            names = [name for name in _PACES if like[name] is not None]
            self.changes.append(nn.ParameterDict({n: torch.zeros_like(like[n]) for n in names}))

    def passes(self, dtype: torch.dtype = torch.float32) -> Iterator[Pass]:
        for index, (grid, rule, feedback, context) in enumerate(super().passes(dtype)):
            changes = self.changes[index].items()  # type: ignore[operator]
            steps = {name: _PACES[name] * change.to(dtype) for name, change in changes}
            if feedback is not None:
                feedback = feedback + steps.pop("feedback")
            yield Pass(
                grid, _moved(rule, steps, getattr(self, f"groups_{index}")), feedback, context
            )

    def passes_for(self, *arguments: Any) -> list[Pass]:
        passes = super().passes_for(*arguments)
        self._refresh()  # nothing that follows from the weights may be kept, since they change
        return passes

    def _fuses(self, passes: list[Pass], *inputs: Tensor) -> bool:
        return False

    def fitted(self) -> AdaptivePatchPCA:
        """A plain model with a copy of the weights as they are now."""
        return AdaptivePatchPCA(list(self.passes(self.get_buffer("mix_0").dtype)), self.backend)

    def save(self, path: storage.Source) -> None:
        self.fitted().save(path)


def _moved(rule: Any, steps: dict[str, Tensor], groups: Tensor) -> SeparableRule:
    # Each feature stays a mean of energies with the same total weight, as `noise_code` assumes.
    pool = rule.pool * (steps["pool"] - steps["pool"].detach().amax(0)).exp()[groups]
    tiny = torch.finfo(pool.dtype).tiny
    return replace(
        rule,
        analysis=rule.analysis + _level(steps["analysis"]),
        synthesis=rule.synthesis + _level(steps["synthesis"]),
        profile=rule.profile * steps["profile"].exp(),
        pool=pool * (rule.pool.sum(0) / pool.sum(0).clamp_min(tiny)),
        hidden=rule.hidden + steps["hidden"],
        hidden_bias=rule.hidden_bias + steps["hidden_bias"],
        head=rule.head + steps["head"][:, groups],
        head_bias=rule.head_bias + steps["head_bias"],
    )


def _level(half: Tensor) -> Tensor:
    """Half a basis, with rows 2, 4 and 6 made to sum to zero."""
    row = torch.arange(len(half), device=half.device)[:, None]
    return half - half.mean(1, keepdim=True) * ((row > 0) & (row % 2 == 0))
