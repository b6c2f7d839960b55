"""`denoise` and its module inside deepinv's solvers."""

import numpy as np
import pytest
import torch
from array_cases import photo, psnr, white

from patchpca import AdaptivePatchPCA, denoise

deepinv = pytest.importorskip("deepinv")


@pytest.mark.parametrize("as_module", [False, True])
def test_a_plug_and_play_solver_fills_in_missing_pixels(as_module):
    clean = torch.from_numpy(photo(3, 64) / 255).permute(2, 0, 1)[None]
    mask = torch.from_numpy(white((1, 1, 64, 64)) > 0).float().expand_as(clean)
    physics = deepinv.physics.Inpainting(clean.shape[1:], mask)
    steps = 20
    solver = deepinv.optim.optim_builder(
        "HQS",
        prior=deepinv.optim.PnP(AdaptivePatchPCA.load("rgb") if as_module else denoise),
        data_fidelity=deepinv.optim.L2(),
        max_iter=steps,
        params_algo={"stepsize": 100.0, "g_param": np.geomspace(0.4, 0.02, steps).tolist()},
    )
    restored = solver(physics(clean), physics)
    assert psnr(255 * restored.numpy(), 255 * clean.numpy()) > 28
