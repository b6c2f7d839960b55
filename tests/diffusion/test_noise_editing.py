import pytest
import skimage.data
import torch

from patchpca import PatchPCA, diffusion
from patchpca.diffusion import spectrum
from patchpca.diffusion.inputs import cover

SIDE, COUNT = 32, 1024


def soft_disc(side=SIDE):
    axis = torch.linspace(-1, 1, side)
    return (1.4 - 1.5 * axis.hypot(axis[:, None])).clamp(0, 1)


def left_half(side=SIDE):
    return (torch.arange(side) < side // 2).repeat(side, 1)


def assert_white(noise):
    """Unit power in each octave, in each channel's mean and over the image, within 4 errors."""
    count, channels, side, _ = noise.shape
    power = torch.fft.fft2(noise, norm="ortho").abs().square().mean((0, 1))
    cycles = torch.fft.fftfreq(side, 1 / side)
    radius = cycles.hypot(cycles[:, None])
    for low, high in ((0.5, 1.5), (1.5, 3), (3, 6), (6, 12), (12, side)):
        band = power[(radius > low) & (radius <= high)]
        assert band.mean() == pytest.approx(1, abs=4 * (2 / (count * channels * len(band))) ** 0.5)
    means = noise.mean((2, 3)) * side
    assert means.mean(0).abs().max() < 4 / count**0.5
    assert (means.T.cov() - torch.eye(channels)).abs().max() < 4 * (2 / count) ** 0.5
    local = torch.nn.functional.avg_pool2d(noise, 4).mul(4).square().mean((0, 1))
    assert (local - 1).abs().max() < 4 * (2 / (count * channels)) ** 0.5


@pytest.fixture(scope="module")
def noise():
    return diffusion.noise(range(COUNT), (3, SIDE, SIDE))


@pytest.fixture(scope="module")
def drawn_from_prior(rgb):
    return diffusion.sample(rgb, diffusion.noise(range(COUNT, 2 * COUNT), (3, SIDE, SIDE)))


@pytest.mark.parametrize("mask", [None, soft_disc(), left_half(), torch.full((SIDE, SIDE), 0.5)])
def test_align_stays_white_over_references_from_the_prior(noise, drawn_from_prior, rgb, mask):
    assert_white(diffusion.align(noise, drawn_from_prior, rgb, 0.9, mask))


@pytest.mark.parametrize("components", [2, 32, slice(20, 200), slice(-100, None)])
@pytest.mark.parametrize("amount", [0.6, 1])
def test_perturb_stays_white(noise, rgb, components, amount):
    assert_white(diffusion.perturb(noise, rgb, components, amount, torch.manual_seed(0)))


def test_the_whiteness_check_catches_a_plain_swap(noise, small_rgb):
    swapped = noise - small_rgb.project(noise, 4) + small_rgb.project(noise.roll(1, 0), 4)
    with pytest.raises(AssertionError):
        assert_white(swapped)


def test_zero_changes_no_bit(noise, drawn_from_prior, rgb):
    z, reference = noise[:2], drawn_from_prior[:2]
    assert torch.equal(diffusion.align(z, reference, rgb, 0), z)
    assert torch.equal(diffusion.align(z, reference, rgb, 1, torch.zeros(SIDE, SIDE)), z)
    assert torch.equal(diffusion.perturb(z, rgb, 8, 0), z)
    assert torch.equal(diffusion.perturb(z, rgb, 0, 1), z)


def test_a_mask_confines_the_edit(noise, drawn_from_prior, rgb, correlation):
    z, reference = noise[:16], drawn_from_prior[:16]
    edited = diffusion.align(z, reference, rgb, 0.9, left_half(4 * SIDE))
    assert torch.equal(edited[..., 17:], z[..., 17:])
    made = diffusion.sample(rgb, edited)
    assert correlation(made[..., :16], reference[..., :16]).mean() > 0.7


def test_a_masked_flat_colour_tints_its_region(noise, rgb):
    red = torch.tensor([1.0, -1, -1]).view(3, 1, 1)
    layout = diffusion.preview(diffusion.align(noise[:16], red, rgb, 0.9, left_half()), rgb)
    redness = layout[:, 0] - layout[:, 1]
    assert redness[..., :16].mean() > redness[..., 16:].mean() + 0.2


def test_steering_rises_with_strength(noise, drawn_from_prior, rgb, correlation):
    z, reference = noise[:16], drawn_from_prior[:16]
    made = [diffusion.sample(rgb, diffusion.align(z, reference, rgb, s)) for s in (0, 0.3, 0.7, 1)]
    scores = torch.stack([correlation(x, reference).mean() for x in made])
    assert (scores.diff() > 0.1).all()
    # The prior's sampler is linear, so a layout's correlation is sin θ: near the strength.
    assert scores.tolist() == pytest.approx([0, 0.3, 0.7, 1], abs=0.15)


@pytest.fixture(scope="module")
def photos():
    arrays = (
        getattr(skimage.data, name)() for name in ("astronaut", "coffee", "chelsea", "rocket")
    )
    pictures = (torch.from_numpy(array).permute(2, 0, 1)[None] / 127.5 - 1 for array in arrays)
    return torch.cat([cover(picture, (SIDE, SIDE)) for picture in pictures]).repeat(4, 1, 1, 1)


def test_a_strong_edit_takes_a_photos_layout_and_keeps_the_seeds_detail(
    noise, photos, rgb, correlation
):
    edited = diffusion.align(noise[:16], photos, rgb, 0.9)
    assert correlation(diffusion.preview(edited, rgb), photos).mean() > 0.93
    fine = [z.diff(n=2).diff(n=2, dim=2).flatten() for z in (edited, noise[:16])]
    assert torch.cosine_similarity(*fine, dim=0) > 0.999
    assert edited.std() == pytest.approx(1, abs=0.02)


def brightness_contrast(noise, prior):
    return diffusion.preview(noise, prior).mean(1).flatten(1).std(1).mean()


def test_a_grey_reference_is_no_harsher_than_a_coloured_one(noise, drawn_from_prior, rgb):
    coloured = drawn_from_prior[:64]
    grey = coloured.mean(1, keepdim=True).expand_as(coloured)
    contrasts = [
        brightness_contrast(diffusion.align(noise[:64], reference, rgb, 1), rgb)
        for reference in (grey, coloured)
    ]
    assert contrasts[0] < 1.1 * contrasts[1]


def test_contrast_follows_the_references_within_limits(noise, drawn_from_prior, rgb):
    plain = brightness_contrast(noise[:64], rgb)
    faint, harsh = (
        brightness_contrast(diffusion.align(noise[:64], scale * drawn_from_prior[:64], rgb, 1), rgb)
        for scale in (0.1, 3)
    )
    assert 0.65 * plain < faint < 0.9 * plain
    assert plain < harsh < 1.25 * plain


def line_art(side):
    ink = torch.zeros(side, side)
    near, far = side // 8, side // 2
    ink[near:far, [near, far]] = ink[[near, far], near:far] = 1
    ink[far:, far:] = torch.eye(side - far)
    return ink


def block(side):
    ink = torch.zeros(side, side)
    ink[side // 2 :, : side // 3] = 1
    return ink


@pytest.mark.parametrize("draw", [line_art, block])
@pytest.mark.parametrize("shape", [(3, 32, 32), (4, 64, 64), (4, 128, 128)])
def test_sketches_steer_layout_not_just_brightness(rgb, sd_prior, correlation, draw, shape):
    prior = rgb if shape[0] == 3 else sd_prior
    # White paper and black ink, in pixels and roughly in Stable Diffusion's latents.
    colours = [[1, 1, 1], [-1, -1, -1]] if prior is rgb else [[2, 1.3, 0, -1], [-0.9, -2.6, 1, 1.2]]
    paper, ink = torch.tensor(colours).float()[:, None, :, None, None]
    reference = paper + draw(shape[1]) * (ink - paper)
    edited = diffusion.align(diffusion.noise(range(4), shape), reference, prior, 0.9)
    assert correlation(diffusion.sample(prior, edited, 8), reference).mean() > 0.5
    assert edited.std() == pytest.approx(1, abs=0.02)


def test_leading_components_hold_the_layout(noise, rgb, correlation):
    def kept(components):
        edited = diffusion.perturb(noise[:16], rgb, components, 1, torch.manual_seed(0))
        return correlation(
            diffusion.preview(edited, rgb), diffusion.preview(noise[:16], rgb)
        ).mean()

    assert kept(32) < 0.3
    assert kept(slice(-32, None)) > 0.99


def test_perturb_is_repeatable_and_fresh_under_the_noises_own_seed(noise, rgb):
    first, second = (
        diffusion.perturb(noise[0], rgb, slice(None), 1, torch.manual_seed(0)) for _ in range(2)
    )
    assert torch.equal(first, second)
    assert (first * noise[0]).mean().abs() < 0.08


@pytest.mark.parametrize("shape", [(3, 1, 1), (3, 2, 9), (2, 3, 40, 7)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_any_size_and_dtype_comes_back(small_rgb, shape, dtype):
    torch.manual_seed(0)
    z = torch.randn(shape).to(dtype)
    for out in (
        diffusion.align(z, torch.rand(3, 50, 21), small_rgb, 1, soft_disc()),
        diffusion.align(z, torch.zeros(3, 1, 1), small_rgb, 1),
        diffusion.perturb(z, small_rgb, 4, 1),
        diffusion.preview(z, small_rgb),
    ):
        assert (out.shape, out.dtype) == (z.shape, dtype)
        assert out.abs().max() < 6


def test_batches_and_autocast_change_nothing(noise, drawn_from_prior, rgb):
    masks = torch.stack([soft_disc(), left_half()])[:, None]
    with torch.autocast("cpu"):
        together = diffusion.align(noise[:2], drawn_from_prior[:2], rgb, 0.9, masks)
    alone = diffusion.align(noise[1], drawn_from_prior[1], rgb, 0.9, masks[1])
    torch.testing.assert_close(together[1], alone)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"noise": torch.zeros(1, 4, 8, 8)}, "prior has 3 channels and the noise has 4"),
        ({"reference": torch.zeros(1, 8, 8)}, "prior has 3 channels and the reference has 1"),
        ({"reference": torch.zeros(3, 3, 8, 8)}, "2 noises and 3 references"),
        ({"reference": torch.full((3, 8, 8), 255.0)}, "black is -1 and white is 1"),
        ({"reference": torch.full((3, 8, 8), torch.nan)}, "NaN"),
        ({"strength": 1.5}, "strength must be from 0 to 1"),
        ({"mask": torch.full((8, 8), 255)}, "mask must be from 0 to 1"),
        ({"mask": torch.ones(3, 8, 8)}, "mask must have 1 channel"),
        ({"sigma": 0}, "sigma must be above 0"),
    ],
)
def test_bad_input_is_named(small_rgb, change, message):
    arguments = {"noise": torch.zeros(2, 3, 8, 8), "reference": torch.zeros(3, 8, 8)}
    with pytest.raises(ValueError, match=message):
        diffusion.align(prior=small_rgb, **arguments | change)


@pytest.mark.gpu
def test_a_large_reference_on_the_gpu(small_rgb):
    z, photo = diffusion.noise(0, (3, 8, 8)), torch.rand(3, 8, 8)
    photo = photo.repeat_interleave(200, 1).repeat_interleave(200, 2)
    found = diffusion.align(z.cuda(), photo.cuda(), small_rgb)
    torch.testing.assert_close(found.cpu(), diffusion.align(z, photo, small_rgb), atol=1e-4, rtol=0)


@pytest.mark.parametrize("side", [1, 2, 3, 4, 5])
def test_each_frequency_s_matrix_is_made_diagonal(side):
    matrices = torch.randn(side, side, 300, dtype=torch.float64)
    matrices = (matrices + matrices.transpose(0, 1)) * torch.logspace(-3, 3, 300)
    matrices[..., 0], matrices[..., 1], matrices[..., 2] = 0, torch.eye(side), 1
    values, axes = spectrum._eigh(matrices)
    torch.testing.assert_close(torch.einsum("ikn,kn,jkn->ijn", axes, values, axes), matrices)
    identity = torch.eye(side, dtype=torch.float64).expand(300, -1, -1)
    torch.testing.assert_close(torch.einsum("kin,kjn->nij", axes, axes), identity)


def test_a_layout_follows_its_size_and_edits_to_the_prior():
    prior, noise = PatchPCA.load("rgb", 3), diffusion.noise(0, (3, 12, 20))
    before = diffusion.preview(noise, prior)
    assert torch.equal(diffusion.preview(noise.mT, prior), diffusion.preview(noise.mT, prior))
    assert torch.equal(diffusion.preview(noise, prior), before)
    prior.eigenvalues.mul_(4)
    assert diffusion.preview(noise, prior).std((2, 3)).min() > 1.9 * before.std((2, 3)).min()


def test_no_mask_is_the_limit_of_a_white_one():
    prior, (noise, picture) = PatchPCA.load("rgb", 5), diffusion.noise([0, 1], (3, 24, 20))
    nearly_white = torch.full((24, 20), 1 - 1e-6)
    edits = (diffusion.align(noise, picture.tanh(), prior, 1, one) for one in (None, nearly_white))
    torch.testing.assert_close(*edits, atol=1e-4, rtol=0)
