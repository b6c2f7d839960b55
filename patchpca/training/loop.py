"""Fitting the adaptive model: gradient descent on the error of the averaged image."""

import math
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from patchpca.dct import dct_matrix
from patchpca.geometry import Crop, covering_axis
from patchpca.models.cascade import Grid, Pass, run_passes
from patchpca.ops import checks
from patchpca.ops.backends.torch_eager.unfold import shrink_whole
from patchpca.rules.adaptive import ADAPTIVE_PATCH, FEATURES, AdaptiveRule
from patchpca.training import DEFAULT_STEPS, SMALLEST_SIDE
from patchpca.training.crops import Crops
from patchpca.training.optimizer import RotatedAdam

# A coarse pass comes first: patch means pass unchanged, so only it removes blotches. One channel
# has no colour to lean on and costs a third, so it gets denser grids.
_COLOUR_GRIDS = {
    "fast": [(4, 4), (1, 4)],
    "balanced": [(3, 3), (1, 3)],
    "best": [(4, 2), (2, 2), (1, 2), (1, 2)],
}
_GREY_GRIDS = {
    "fast": [(4, 4), (1, 4)],
    "balanced": [(2, 2), (1, 2)],
    "best": [(2, 2), (1, 1), (1, 1), (1, 1), (1, 1)],
}
_NOISE_RANGE = (4 / 255, 70 / 255)
# Crops with far less noise, from which the rule learns to leave clean 16-bit data alone.
_FAINT_SHARE = 0.08
_LEARNING_RATE = 0.012


def _cosine_basis() -> Tensor:
    """The 2-D DCT, which is what PCA gives for the patches of photos, with its ties settled."""
    waves = torch.from_numpy(dct_matrix(ADAPTIVE_PATCH))
    return torch.kron(waves, waves).T


class _TrainablePass(nn.Module):
    """One pass, parametrised so that the basis stays orthonormal and the pool stays positive.

    The constant factors in `forward` set how fast each part learns.
    """

    cosines: Tensor

    def __init__(
        self, grid: Grid, channels: int, refines: bool, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.grid = grid
        n, m = ADAPTIVE_PATCH**2, channels * ADAPTIVE_PATCH**2
        self.register_buffer("cosines", _cosine_basis()[:, 1:].float())

        # Each feature starts as the energy around one frequency, most of them low.
        frequency = torch.arange(float(ADAPTIVE_PATCH))
        places = torch.cartesian_prod(torch.arange(channels) * 3.0, frequency, frequency)
        self.register_buffer("varies", places[:, 1:].sum(1, keepdim=True) > 0)
        likelihood = self.get_buffer("varies")[:, 0] / (1 + places.norm(dim=1)) ** 2
        centres = places[torch.multinomial(likelihood, FEATURES, generator=generator)]
        distance = torch.cdist(places, centres) ** 2
        head = (-distance / 4).softmax(1).T / 2
        head[:, 0] = 0.01

        self.turn = nn.Parameter(torch.zeros(n - 1, n - 1))
        self.pool = nn.Parameter((-distance / (1 + centres.norm(dim=1) / 2)).clamp_min(-8) / 4)
        self.hidden = nn.Parameter(torch.randn(FEATURES, FEATURES, generator=generator) / 10)
        self.hidden_bias = nn.Parameter(torch.zeros(FEATURES))
        self.head = nn.Parameter(head.contiguous())
        self.head_bias = nn.Parameter(torch.full((m,), float(refines)))
        self.noise = nn.Parameter(torch.full((channels,), -0.1 * refines))
        self.feedback = nn.Parameter(torch.zeros(())) if refines else None

    def forward(self, mix: Tensor) -> Pass:
        turn = (self.turn - self.turn.T) / 20
        identity = torch.eye(len(turn), dtype=turn.dtype, device=turn.device)
        rotation = torch.linalg.solve_ex(identity - turn, identity + turn)[0]
        profile = (4 * self.noise).exp() / self.grid.scale
        rule = AdaptiveRule(
            mix,
            F.pad(self.cosines @ rotation, (1, 0)),
            profile[:, None].expand(-1, ADAPTIVE_PATCH**2).reshape(1, -1),
            (4 * self.pool).masked_fill(~self.get_buffer("varies"), -math.inf).softmax(0),
            self.hidden,
            self.hidden_bias,
            self.head,
            self.head_bias,
        )
        return Pass(self.grid, rule, self.feedback)


def _shrink(x: Tensor, sigma: Tensor, rule: AdaptiveRule, stride: int) -> Tensor:
    """`ops.shrink` for small square crops, keeping the intermediates for the gradient."""
    side = x.shape[-1]
    stride = max(stride, 2)  # a quarter of the work, and the rule carries over to stride 1
    axis = covering_axis(side, ADAPTIVE_PATCH, stride)
    trail = axis.extent(ADAPTIVE_PATCH, stride) - axis.lead - side
    extended = F.pad(x, (axis.lead, trail) * 2, mode="reflect")
    return shrink_whole(extended, sigma[:, 0], rule, stride, Crop(axis.lead, axis.lead, side, side))


def train(
    images: Tensor | Iterable[Tensor],
    quality: str,
    *,
    steps: int = DEFAULT_STEPS,
    batch_size: int = 8,
    seed: int = 0,
    device: torch.device | str = "cpu",
    progress: Callable[[], object] = lambda: None,
) -> list[Pass]:
    """Fit the passes of `quality` on crops under white noise of many levels.

    The images are held in memory. `progress` is called after every step.
    """
    checks.whole_number("steps", steps, 1, 10**9)
    checks.whole_number("batch_size", batch_size, 1, 10**6)
    generator = torch.Generator().manual_seed(seed)
    crops = Crops(images, generator)
    mix = crops.colour_axes().to(device)
    grids = [Grid(*one) for one in (_GREY_GRIDS if crops.channels == 1 else _COLOUR_GRIDS)[quality]]
    model = nn.ModuleList(
        _TrainablePass(grid, crops.channels, grid in grids[:index], generator)
        for index, grid in enumerate(grids)
    ).to(device)
    side = min(SMALLEST_SIDE + 4 * grids[0].scale, crops.shortest_side)

    optimizer = RotatedAdam(model.parameters())
    low, high = _NOISE_RANGE
    for step in range(steps):
        clean = crops.draw(batch_size, side)
        level, faint = torch.rand(2, batch_size, 1, 1, 1, generator=generator)
        sigma = low * torch.where(faint < _FAINT_SHARE, 0.002, high / low) ** level
        noisy = clean + sigma * torch.randn(clean.shape, generator=generator)
        clean, sigma, noisy = clean.to(device), sigma.to(device), noisy.to(device)
        with torch.enable_grad():
            error = run_passes(noisy, sigma, [one(mix) for one in model], _shrink) - clean
            # The error grows about as σ^1.2, and as σ² when faint: this weighs all levels alike.
            weight = 30 * (sigma + low / 2) ** 0.8 / sigma**2
            (weight * error[..., 2:-2, 2:-2].square()).mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step(_LEARNING_RATE * min((step + 1) / 100, 1, 1.5 * (1 - step / steps)))
        progress()

    with torch.no_grad():
        return [one(mix.cpu()) for one in model.cpu()]
