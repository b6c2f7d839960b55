"""Latents as the sequences of tokens that FLUX's transformers take."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Tokens(NamedTuple):
    """A token holds a square of `side` latents, and its position has `axes` coordinates."""

    side: int
    axes: int

    def pack(self, latents: Tensor) -> Tensor:
        """(N, C, H, W) as (N, tokens, C · side²), row by row."""
        height, width = latents.shape[2:]
        if height % self.side or width % self.side:
            raise ValueError(f"FLUX.1 needs latents with even sides, not {height}×{width}")
        return F.pixel_unshuffle(latents, self.side).flatten(2).mT.contiguous()

    def positions(self, latents: Tensor) -> Tensor:
        """The `img_ids` (tokens, axes) of `pack(latents)`: row and column are axes 1 and 2."""
        sides = (1, *(side // self.side for side in latents.shape[2:]), 1)[: self.axes]
        return torch.cartesian_prod(*(torch.arange(n, device=latents.device) for n in sides))

    def unpack(self, tokens: Tensor, positions: Tensor) -> Tensor:
        rows, cols = (int(last) + 1 for last in positions.reshape(-1, self.axes).amax(0)[1:3])
        if rows * cols != tokens.shape[1]:
            raise ValueError("the tokens are not those of one picture: leave out `image=`")
        return F.pixel_shuffle(tokens.mT.unflatten(2, (rows, cols)), self.side)


FLUX_1 = Tokens(side=2, axes=3)
FLUX_2 = Tokens(side=1, axes=4)  # its latents are folded 2×2 into channels already
