"""`denoise` inside other programs: threads, data loaders and solvers."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from array_cases import blotchy, noisy_photo, photo, psnr, white
from skimage.restoration import calibrate_denoiser

from patchpca import denoise, estimate_noise
from patchpca.models.adaptive import shipped_model


def test_the_thread_count_changes_no_bit():
    clean = photo(3, 380)
    image = clean + np.sqrt(clean) * blotchy(clean.shape)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(denoise(image))
    finally:
        torch.set_num_threads(before)
    np.testing.assert_array_equal(results[1], results[0])
    np.testing.assert_array_equal(results[2], results[0])


@pytest.mark.parametrize("options", [{}, {"sigma": 15, "chroma": 2}])
def test_torchs_default_device_does_not_matter(options):
    image = noisy_photo(3, 32)
    with torch.device("meta"):
        found = denoise(image, **options)
    np.testing.assert_array_equal(found, denoise(image, **options))


def test_torch_func_needs_the_noise_to_be_given():
    x = torch.from_numpy(noisy_photo(1, 24))
    noise, leaf = estimate_noise(x), x.clone().requires_grad_()
    # Under torch.func plain torch serves, and the SIMD kernel rounds differently.
    (wanted,) = torch.autograd.grad(denoise(leaf, backend="torch").square().mean(), leaf)
    shipped_model.cache_clear()  # a program's first call may be under the transform
    torch.testing.assert_close(
        torch.func.grad(lambda y: denoise(y, noise).square().mean())(x), wanted
    )
    with pytest.raises(ValueError, match="call estimate_noise"):
        torch.func.grad(lambda y: denoise(y).sum())(x)


def test_a_compiled_caller_compiles_only_its_own_steps():
    graphs, x = [], torch.from_numpy(noisy_photo(1, 24))

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(lambda y: denoise(y + 1) * 2, backend=counting)
    for _ in range(2):
        assert torch.equal(compiled(x), denoise(x + 1) * 2)
    assert len(graphs) == 2


def test_calls_from_threads():
    images = [noisy_photo(3, 64, sigma) for sigma in range(5, 45, 5)]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(denoise, images)), list(map(denoise, images)))


def test_calls_from_data_loader_workers():
    images = list(torch.from_numpy(white((4, 3, 64, 64))))
    wanted = [denoise(image) for image in images]
    loader = torch.utils.data.DataLoader(
        images, None, num_workers=2, collate_fn=denoise, timeout=60
    )
    assert torch.equal(torch.stack(list(loader)), torch.stack(wanted))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_calls_from_a_forked_pool_after_one_in_the_parent():
    image, before = noisy_photo(3, 256), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        wanted = denoise(image)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            found = pool.apply_async(denoise, (image,)).get(timeout=60)
    finally:
        torch.set_num_threads(before)
    np.testing.assert_array_equal(found, wanted)


def test_calibrate_denoiser_finds_the_noise_level():
    clean, noisy = photo(1) / 255, noisy_photo(1, sigma=25.5) / 255
    calibrated, (tried, losses) = calibrate_denoiser(
        noisy, denoise, {"sigma": [0.01, 0.1, 1.0]}, extra_output=True
    )
    assert tried[np.argmin(losses)] == {"sigma": 0.1}
    assert psnr(255 * calibrated(noisy), 255 * clean) > psnr(255 * noisy, 255 * clean) + 4
