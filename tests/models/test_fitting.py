"""`PatchPCA.fit` and its moments."""

import random
import weakref

import pytest
import torch
import torch.nn.functional as F

from patchpca import PatchPCA
from patchpca.models import moments
from patchpca.models.moments import PatchMoments


@pytest.fixture
def images():
    return torch.rand(5, 2, 12, 14, dtype=torch.float64).cumsum(3)


@pytest.mark.parametrize("offset", [0, 1e7])
@pytest.mark.parametrize("block", [100, 1 << 21])
def test_matches_the_covariance_of_all_patches(monkeypatch, images, offset, block):
    monkeypatch.setattr(moments, "_BLOCK_NUMBERS", block)
    patches = F.unfold(images, 3).mT.flatten(0, 1)
    prior = PatchPCA.fit(images + offset, 3)
    torch.testing.assert_close(prior.mean - offset, patches.mean(0))
    torch.testing.assert_close(prior.covariance, patches.T.cov(correction=0))


@pytest.mark.parametrize("axes", [(2,), (3,), (2, 3)])
def test_lags_give_the_moments_of_the_unfolded_patches(monkeypatch, axes):
    monkeypatch.setattr(moments, "_cheapest_axes", lambda shape, p: axes)
    draw = random.Random(0)
    for _ in range(25):
        p, offset = draw.randint(2, 6), draw.choice([0, 1e7])
        shape = draw.randint(1, 3), draw.randint(1, 4), *(p + draw.randrange(15) for _ in "yx")
        x = torch.randn(shape, dtype=torch.float64).cumsum(2).cumsum(3) + offset
        patches = F.unfold(x - offset, p).mT.flatten(0, 1)
        found = PatchMoments(p).update(x)
        assert found.count == len(patches)
        assert torch.equal(found.covariance, found.covariance.T)
        torch.testing.assert_close(found.mean - offset, patches.mean(0))
        expected = patches.T.cov(correction=0)
        torch.testing.assert_close(found.covariance, expected, rtol=0, atol=1e-11)


def test_an_image_that_goes_by_lags_in_several_blocks(monkeypatch):
    monkeypatch.setattr(moments, "_BLOCK_NUMBERS", 1 << 15)
    x = torch.randn(1, 1, 181, 200, dtype=torch.float64).cumsum(3)
    assert [axes for _, axes in moments._blocks(x, 13)] == [(2, 3)] * 2
    expected = F.unfold(x, 13)[0].cov(correction=0)
    torch.testing.assert_close(PatchMoments(13).update(x).covariance, expected, rtol=0, atol=1e-11)


def test_any_split_merges_to_the_same_prior(images):
    whole = PatchPCA.fit(images, 3)
    merged = (
        PatchMoments(3)
        .merge(PatchMoments(3))
        .update(images[3:])
        .merge(PatchMoments(3).update(images[:3]))
    )
    for prior in (PatchPCA.fit(merged, 3), PatchPCA.fit(iter([images[0], images[1:]]), 3)):
        torch.testing.assert_close(prior.state_dict(), whole.state_dict())


def test_lets_go_of_each_image():
    seen = []

    def stream():
        for _ in range(6):
            assert sum(image() is not None for image in seen) <= 2
            image = torch.rand(1, 8, 8)
            seen.append(weakref.ref(image))
            yield image

    assert PatchPCA.fit(stream(), 2).eigenvalues[0] > 0


def test_flat_images():
    prior = PatchPCA.fit(torch.full((2, 3, 8, 8), 0.3), 3)
    x = torch.rand(1, 3, 8, 8)
    assert prior.eigenvalues.max() < 1e-20
    torch.testing.assert_close(prior(x, 0.1), torch.full_like(x, 0.3))
    torch.testing.assert_close(prior(x, 0), x)


def test_grey_stored_as_rgb(images):
    grey = images[:, :1]
    as_rgb = PatchPCA.fit(grey.expand(-1, 3, -1, -1), 3)(grey.expand(-1, 3, -1, -1), 0.3 * 3**0.5)
    torch.testing.assert_close(as_rgb, PatchPCA.fit(grey, 3)(grey, 0.3).expand_as(as_rgb))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "no images"),
        (torch.zeros(0, 1, 8, 8), "no images"),
        (torch.zeros(8, 8), r"\(C, H, W\)"),
        (torch.zeros(1, 8, 8, dtype=torch.uint8), "floating-point"),
        (torch.zeros(1, 2, 8), "holds no 3×3 patch"),
        (torch.full((1, 8, 8), torch.nan), "NaN"),
        ([torch.zeros(1, 8, 8), torch.zeros(3, 8, 8)], "both 1 and 3 channels"),
    ],
)
def test_bad_data(data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PatchPCA.fit(data, 3)
