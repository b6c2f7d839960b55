"""The oracle against answers that were reached another way."""

import itertools

import numpy as np
import pytest
import torch

from patchpca.validation.cases import random_prior


def reference_prior(channels, p, **settings):
    prior = random_prior(channels, p).double()
    prior.eigenvectors.copy_(torch.linalg.qr(prior.eigenvectors)[0])
    for name, value in {"backend": "reference", **settings}.items():
        setattr(prior, name, value)
    return prior


def posterior_mean(prior, patch, sigma):
    mean, covariance = prior.mean.numpy(), prior.covariance.numpy()
    noisy = covariance + sigma**2 * np.eye(len(mean))
    return (mean + covariance @ np.linalg.solve(noisy, patch.ravel() - mean)).reshape(patch.shape)


def test_one_patch_as_large_as_the_image_is_the_gaussian_posterior_mean():
    prior, x = reference_prior(3, 6, border="valid"), torch.rand(1, 3, 6, 6, dtype=torch.float64)
    np.testing.assert_allclose(
        prior(x, 0.3)[0], posterior_mean(prior, x[0].numpy(), 0.3), atol=1e-13
    )


@pytest.mark.parametrize("border", ["reflect", "circular", "valid"])
@pytest.mark.parametrize("stride", [1, 2, 3, 4])
@pytest.mark.parametrize("size", [(1, 2), (3, 7), (9, 6)])
def test_borders_strides_and_sigma_maps_follow_their_definitions(border, stride, size):
    p = 4
    height, width = (side + 3 * (border == "valid") for side in size)
    prior = reference_prior(2, p, border=border, stride=stride)
    x, sigma = torch.rand(1, 3, height, width, dtype=torch.float64).split(2, 1)

    mode = "wrap" if border == "circular" else "reflect"
    image, noise = (np.pad(t[0].numpy(), [(0, 0), (p, p), (p, p)], mode) for t in (x, sigma))
    total, count = np.zeros_like(image), np.zeros_like(noise)

    def starts(side):
        if border == "valid":
            return {*range(0, side - p, stride), side - p}
        return [start for start in range(1 - p, side) if start % stride == 0]

    for top, left in itertools.product(starts(height), starts(width)):
        window = np.s_[:, top + p : top + 2 * p, left + p : left + 2 * p]
        total[window] += posterior_mean(prior, image[window], np.sqrt(np.mean(noise[window] ** 2)))
        count[window] += 1
    inside = np.s_[:, p:-p, p:-p]
    np.testing.assert_allclose(prior(x, sigma)[0], total[inside] / count[inside], atol=1e-11)
