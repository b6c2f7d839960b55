"""The SIMD kernels of the noise estimate and of retouching, against their plain torch."""

from unittest import mock

import numpy as np
import pytest
import torch

from patchpca import denoise, estimate_noise
from patchpca.noise.sampling import as_blocks, blocks_of, mosaic_of
from patchpca.ops.backends import simd
from patchpca.retouch import tone
from patchpca.validation.subjects import backend_subjects

pytestmark = pytest.mark.skipif(bool(simd.unavailable()), reason="needs the native module")
SUBJECTS = [subject for subject in backend_subjects() if subject.name.startswith("simd")]


def clipped_photo(height=300, width=420):
    """With a black border and a saturated sky."""
    ramp = np.linspace(-10, 265, width)[:, None] + np.zeros((height, 1, 3))
    image = (ramp + np.random.default_rng(0).normal(0, 25, ramp.shape)).clip(0, 255)
    image[:30], image[-12:] = 255, 0
    return image.astype(np.float32)


@pytest.mark.parametrize("subject", SUBJECTS, ids=lambda subject: subject.name)
def test_the_tone_agrees_under_random_weights(subject):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = tone.ToneNetwork().requires_grad_(False)
    case = subject.cases("tone", torch.float32)[1]
    with mock.patch.object(tone.shipped, "load", return_value=network):
        tone.shipped_network.cache_clear()
        try:
            assert subject.measure(case, torch.float32, False)[0].share <= 1
        finally:
            tone.shipped_network.cache_clear()


def test_a_photo_takes_the_kernels_and_comes_out_as_from_torch():
    image = clipped_photo()
    with mock.patch.object(simd, "run", wraps=simd.run) as run:
        found = denoise(image)
    kernels = {call.args[0] for call in run.call_args_list}
    assert kernels == {"block_features", "network", "restore_tone", "classify", "constrain"}
    with mock.patch.object(simd, "unavailable", return_value="switched off"):
        np.testing.assert_allclose(found, denoise(image), rtol=0, atol=0.01)


@pytest.mark.parametrize("dtype", ["u1", "f4", "f8"])
@pytest.mark.parametrize("channels", [0, slice(None)], ids=["grey", "colour"])
def test_the_thread_count_changes_no_bit(channels, dtype):
    image, before, found = clipped_photo()[..., channels].astype(dtype), torch.get_num_threads(), []
    try:
        for threads in (1, 3, 7):
            torch.set_num_threads(threads)
            found.append((estimate_noise(image).sigma, denoise(image).tobytes()))
    finally:
        torch.set_num_threads(before)
    assert len(set(found)) == 1


@pytest.mark.parametrize("size", [(16, 16), (17, 500), (5, 90), (300, 420)], ids=str)
def test_blocks_that_are_copied_directly_are_those_of_the_mosaic(size):
    plane = np.moveaxis(clipped_photo(*size), 2, 0)
    expected = as_blocks(mosaic_of(plane))
    for same in (plane, plane.astype(">f4"), plane[:, ::-1].copy()[:, ::-1], torch.tensor(plane)):
        assert torch.equal(blocks_of(same), expected)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.float32, torch.float64])
def test_blocks_are_copied_directly_from_any_view_of_a_batch(dtype):
    whole = torch.randint(256, (2, 3, 3, 50, 70), generator=torch.Generator().manual_seed(0))
    whole = whole.to(dtype)
    views = whole[1:, ::2, 1:, 3::2, 5:], whole.transpose(0, 2).mT, whole[:1].expand_as(whole)
    for view in views:
        assert torch.equal(blocks_of(view), as_blocks(mosaic_of(view)))


def test_a_tensor_can_still_be_resized_after_its_estimate():
    image = torch.rand(32, 32)
    estimate_noise(image)
    assert image.resize_(64, 64).shape == (64, 64)
