"""The Triton kernels of the noise estimate, against plain torch."""

import math

import pytest
import torch
from skimage import data

from patchpca.noise import steps
from patchpca.noise.sampling import MOST_BLOCKS, as_blocks, mosaic_of
from patchpca.ops.backends import triton_launch as backend
from patchpca.ops.backends import triton_runner
from patchpca.retouch import restore_tone
from patchpca.retouch.totals import constrain_step

REASON = backend.unavailable()
pytestmark = pytest.mark.skipif(bool(REASON), reason=str(REASON))
DEVICE = torch.device("cpu" if backend.interpreted() else "cuda")


def photo(channels):
    clean = torch.from_numpy(data.astronaut()).permute(2, 0, 1)[:channels]
    return (clean + 12 * torch.randn(clean.shape)).round().clamp(0, 255)


def awkward_blocks(channels):
    blocks = as_blocks(mosaic_of(photo(channels), 9))
    blocks[0] = 7
    blocks[1, -1, 3, 4] = math.nan
    blocks[2, 0, 0, 0] = math.inf
    blocks[3, -1, :12] = 255  # most of its cells are constant
    blocks[4, 1:] = 0
    blocks[5, :, :4, :4] = -9999
    return blocks[[0, 1, 6, 2, 3, 7, 4, 5, 8]]  # each three have a usable one


def assert_alike(found, expected, atol):
    for name, a, b in zip(expected._fields, found, expected, strict=True):
        torch.testing.assert_close({name: a.cpu()}, {name: b}, atol=atol, rtol=1e-5, equal_nan=True)


@pytest.mark.parametrize(("channels", "scale"), [(3, 1), (1, 1e-12), (1, 1e20)])
def test_statistics_and_features(channels, scale):
    blocks = awkward_blocks(channels) * scale
    expected, expected_rows = steps.block_features.definition(blocks, 3)
    for part in (expected.local, expected.shapes):  # nothing reads those of an unusable block
        part[expected.values[..., 0].isnan()] = math.nan
    found, rows = steps.block_features.on("triton")(blocks.to(DEVICE), 3)
    assert_alike(found, expected, 2e-4)
    assert_alike(rows, expected_rows, 2e-4)


@pytest.mark.parametrize("count", [1, 33, MOST_BLOCKS])
def test_features_of_many_blocks_of_which_one_channel_is_constant(monkeypatch, count):
    blocks = as_blocks(mosaic_of(photo(3) / 20))[-count:]
    blocks[:, 1], blocks[5::7] = 3, math.nan
    blocks, start = torch.cat([blocks, 5 * blocks.flip(0)]), triton_runner.start
    expected, expected_rows = steps.block_features.definition(blocks, 2)

    def with_plain_statistics(launch):  # the interpreter would take minutes over them
        if launch.kernel.__name__ != "block_statistics_kernel":
            return start(launch)
        for target, values in zip(launch.arguments, expected, strict=False):
            target.copy_(values)
        return None

    monkeypatch.setattr(triton_runner, "start", with_plain_statistics)
    _, rows = steps.block_features.on("triton")(blocks.to(DEVICE), 2)
    assert_alike(rows, expected_rows, 2e-4 if count > 1 else 1e-3)


@pytest.mark.parametrize(
    "step",
    [steps.block_features, steps.network, restore_tone, constrain_step],
    ids=lambda step: step.name,
)
def test_the_first_use_check_passes_these_kernels_and_no_others(monkeypatch, step):
    assert step.failure("triton", DEVICE, 3, torch.float32) is None
    start = triton_runner.start

    def slightly_off(launch):
        start(launch)
        if launch.arguments[0].is_floating_point():
            launch.arguments[0].view(-1)[-1] += 0.05

    monkeypatch.setattr(triton_runner, "start", slightly_off)
    assert "wrong answer" in step.failure("triton", DEVICE, 3, torch.float32)
