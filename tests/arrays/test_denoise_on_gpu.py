"""`denoise` on a CUDA device, against its own result on the CPU."""

from unittest import mock

import numpy as np
import pytest
import torch
from array_cases import blotchy, photo

from patchpca import PatchPCA, denoise, estimate_noise
from patchpca.arrays import pictures

pytestmark = pytest.mark.gpu

# Tensor cores round to 11 bits, so the devices agree to about that share of the range.
TENSOR_CORE_ERROR = 255 * 2**-10


def camera_photo() -> np.ndarray:
    clean = photo(3, 300)
    image = (clean + np.sqrt(clean + 5) * blotchy(clean.shape)).clip(0, 255)
    image[:20] = 0
    return image


@pytest.mark.parametrize("sigma", [None, 10])
@pytest.mark.parametrize("dtype", ["u1", "u2", "i4", "f2", "f4", "f8"])
def test_a_cuda_tensor_stays_on_its_device(dtype, sigma):
    x = torch.from_numpy(camera_photo().astype(dtype)).permute(2, 0, 1)
    result = denoise(x.cuda(), sigma)
    assert result.is_cuda and result.dtype == x.dtype
    wanted, rounding = denoise(x.double(), sigma), 255 * torch.finfo(torch.float16).eps
    if not x.is_floating_point():  # integers keep their total within their range, unlike floats
        wanted, rounding = denoise(x, sigma).double(), 1
    assert (result.cpu().double() - wanted).abs().max() <= TENSOR_CORE_ERROR + rounding


@pytest.mark.parametrize("dtype", ["f4", "f8"])  # by Triton's kernels, and by plain torch
def test_the_estimate_is_alike_on_both_devices(dtype):
    x = torch.from_numpy(camera_photo().astype(dtype)).permute(2, 0, 1)
    # σ is the exponential of a network's output, whose sums each device rounds in its own way.
    assert estimate_noise(x.cuda()).sigma == pytest.approx(estimate_noise(x).sigma, rel=1e-3)


@pytest.mark.parametrize("side", [120, 400])
def test_an_array_goes_to_the_gpu_tile_by_tile(side):
    image = camera_photo()
    image[100:160, 90:200] = np.nan
    with mock.patch.object(pictures, "GPU_TILE", side**2):
        result = denoise(image, device="cuda")
    np.testing.assert_allclose(result, denoise(image), rtol=0, atol=TENSOR_CORE_ERROR)


def test_gpu_memory_does_not_grow_with_the_image():
    def peak(repeats: int) -> int:
        image = np.tile(camera_photo().astype(np.uint8), (repeats, repeats, 1))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with mock.patch.object(pictures, "GPU_TILE", 600**2):
            denoise(image, 10, device="cuda")
        return torch.cuda.max_memory_allocated() - before

    assert peak(12) < 1.2 * peak(6)


def test_a_callers_model_is_not_moved():
    prior, image = PatchPCA.load("rgb", 5, (0, 255)), camera_photo()
    result = denoise(image, 10, model=prior, device="cuda")
    assert prior.mean.is_cpu
    np.testing.assert_allclose(result, denoise(image, 10, model=prior), 0, TENSOR_CORE_ERROR)
