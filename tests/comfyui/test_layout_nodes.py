import re
from types import SimpleNamespace

import pytest
import torch
from comfy import model_management
from comfy_cases import (
    VAE,
    as_sampled,
    correlation,
    empty_latent,
    fitted,
    photo,
    random_noise,
    run,
    said,
    scenes,
    space_of,
)

from patchpca import diffusion
from patchpca.comfyui.priors import BoundPrior
from patchpca.diffusion.latents import without_stripes

REFERENCE = scenes(1, 192)[0]


def encoded(image, family="SD15"):
    return {"samples": VAE(family).encode(image)}


@torch.inference_mode()
def aligned(latent, family="SD15", reference=REFERENCE, **inputs):
    noise = run("AlignNoise", prior=fitted(family), reference=reference, **inputs)
    assert noise.seed == inputs.get("noise_seed", 0)
    return noise.generate_noise(as_sampled(latent, family))


def layout(noise, family):
    """The picture that this noise holds, worked out without the nodes."""
    vae, planes = VAE(family), noise.flatten(1, -3)
    latents = diffusion.preview(planes, fitted(family).prior).view(noise.shape)
    pictures = vae.decode(vae.format.process_out(latents)).flatten(0, -4).movedim(-1, 1)
    return without_stripes(pictures, latents).movedim(1, -1)


@pytest.mark.parametrize("family", ["SD15", "Wan21"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("picked", [{}, {"batch_index": [4, 1, 4]}], ids=["batch", "picked"])
def test_strength_0_gives_the_bits_of_random_noise(family, dtype, picked):
    latent = empty_latent(104, 72, 3) | picked
    latent["samples"] = latent["samples"].to(dtype)
    noise = aligned(latent, family, noise_seed=2**64 - 1, strength=0.0)
    assert noise.dtype == dtype
    assert torch.equal(noise, random_noise(as_sampled(latent, family), 2**64 - 1))


@pytest.mark.parametrize("family", ["SD15", "Flux", "Wan21"])
@pytest.mark.parametrize("kind", ["image", "latent"])
def test_the_layout_follows_a_reference_of_another_size_and_shape(family, kind):
    wide = torch.nn.functional.pad(scenes(1, 384)[0], (0, 0, 64, 64))  # the crop removes this
    reference = wide if kind == "image" else encoded(wide, family)
    latent = as_sampled(empty_latent(192, 192, 2), family)
    noise = aligned(latent, family, reference, strength=0.9)
    assert noise.shape == latent["samples"].shape and abs(noise.std() - 1) < 0.05
    steered, unsteered = layout(noise, family), layout(random_noise(latent, 0), family)
    assert (correlation(steered, REFERENCE) - correlation(unsteered, REFERENCE)).min() > 0.3
    assert correlation(steered, layout(aligned(latent, family, strength=0.9), family)).min() > 0.98


@pytest.mark.parametrize("family", ["SD15", "Wan21"])
def test_a_latent_is_scaled_as_the_model_would_scale_it(family):
    vae, latent = VAE(family), as_sampled(empty_latent(192, 192), family)
    target = vae.format.process_in(vae.encode(REFERENCE)).flatten(1, -3)
    expected = diffusion.align(random_noise(latent, 0).flatten(1, -3), target, fitted(family).prior)
    for reference in (REFERENCE, encoded(REFERENCE, family)):
        noise = aligned(latent, family, reference).flatten(1, -3)
        torch.testing.assert_close(noise, expected, atol=1e-3, rtol=0)


def test_each_picture_of_a_batch_can_have_its_own_reference():
    references = torch.cat(scenes(2, 192))
    latent = empty_latent(192, 192, 2)
    alone = [aligned(latent, "Wan21", references[index, None])[index] for index in range(2)]
    torch.testing.assert_close(
        aligned(latent, "Wan21", references), torch.stack(alone), atol=1e-4, rtol=0
    )
    with pytest.raises(ValueError, match="3 noises and 2 references"):
        aligned(empty_latent(192, 192, 3), reference=references)


@pytest.mark.parametrize("shape", [(1, 192, 192), (96, 96)])
def test_a_mask_leaves_the_rest_of_the_noise_alone(shape):
    latent, mask = empty_latent(192, 192), torch.zeros(shape)
    mask[..., : shape[-1] // 2] = 1.01  # as a blur can leave it
    changed = aligned(latent, mask=mask) != random_noise(latent, 0)
    assert changed[..., :12].all() and not changed[..., 13:].any()


def test_the_mask_of_a_picture_that_has_none_is_ignored():
    latent = empty_latent(192, 128)
    assert torch.equal(aligned(latent, mask=torch.zeros(1, 64, 64)), aligned(latent))


def test_a_black_mask_steers_nothing_and_says_so(caplog):
    latent = empty_latent(192, 128)
    assert torch.equal(aligned(latent, mask=torch.zeros(1, 128, 192)), random_noise(latent, 0))
    assert "steers nothing" in caplog.text


def test_a_warning_goes_with_its_cause():
    inputs = {"prior": fitted("SD15"), "reference": REFERENCE}
    assert "steers nothing" in said("AlignNoise", mask=torch.zeros(1, 8, 8), **inputs)
    assert said("AlignNoise", mask=torch.ones(1, 8, 8), **inputs) == ""


@pytest.mark.parametrize(
    "samples, message",
    [
        (torch.ones(1, 16, 8, 8), "has 16 channels and the prior's latents have 4"),
        (torch.ones(1, 4, 3, 8, 8), "is a video of 3 latent frames"),
        (torch.ones(1, 4, 100), "holds no pictures"),
        (SimpleNamespace(is_nested=True), "is nested"),
    ],
)
def test_latents_of_another_kind_are_refused_by_name(samples, message):
    prior, other = fitted("SD15"), {"samples": samples}
    with pytest.raises(ValueError, match=f"the reference {message}"):
        run("AlignNoise", prior=prior, reference=other)
    with pytest.raises(ValueError, match=f"the sampled latent {message}"):
        run("AlignNoise", prior=prior, reference=REFERENCE).generate_noise(other)
    with pytest.raises(ValueError, match=f"the latent {message}"):
        run("PreviewSeed", prior=prior, latent=other)
    with pytest.raises(ValueError, match=f"the latent {message}"):
        run("SearchSeeds", prior=prior, reference=REFERENCE, latent=other)


def test_an_empty_latent_is_no_reference():
    with pytest.raises(ValueError, match="the reference is an empty latent"):
        aligned(empty_latent(64, 64), reference=empty_latent(64, 64))


@pytest.mark.parametrize("family", ["SD15", "Flux", "Wan21"])
def test_a_preview_shows_the_noise_that_a_sampler_would_draw(family):
    latent = empty_latent(128, 96, 2) | {"batch_index": [3, 0]}
    image = run("PreviewSeed", prior=fitted(family), latent=latent, noise_seed=7)
    assert image.shape == (2, 96, 128, 3)
    torch.testing.assert_close(image, layout(random_noise(as_sampled(latent, family), 7), family))


def test_a_preview_can_show_an_aligned_noise():
    prior, latent = fitted("SD15"), empty_latent(128, 96)
    noise = run("AlignNoise", prior=prior, reference=REFERENCE, noise_seed=3)
    image = run("PreviewSeed", prior=prior, latent=latent, noise=noise)
    torch.testing.assert_close(image, layout(aligned(latent, noise_seed=3), "SD15"))


def test_an_empty_latent_takes_the_scale_of_flux_2():
    space = space_of("Flux2")
    prior = BoundPrior(space.fit(torch.rand(64, 3, 256, 256), 256, 1), space)
    image = run("PreviewSeed", prior=prior, latent=empty_latent(96, 64))
    assert image.shape == (1, 64, 96, 3)
    noise = run("AlignNoise", prior=prior, reference=REFERENCE)
    assert noise.generate_noise(as_sampled(empty_latent(96, 64), "Flux2")).shape == (1, 128, 4, 6)


@pytest.mark.parametrize("family", ["SD15", "Flux", "Flux2", "Wan21"])
@pytest.mark.parametrize("shape", [(2, 4, 9, 12), (1, 16, 5, 7), (1, 128, 6, 4)])
@pytest.mark.parametrize("pixels", [None, 8, 16])
def test_an_empty_latent_is_fitted_as_a_sampler_fits_it(family, shape, pixels):
    latent = {"samples": torch.zeros(shape).half()}
    latent |= {"downscale_ratio_spacial": pixels} if pixels else {}  # older versions note nothing
    torch.testing.assert_close(space_of(family).as_sampled(latent), as_sampled(latent, family))


@pytest.mark.parametrize("family", ["SD15", "Wan21"])
@pytest.mark.parametrize("kind", ["image", "latent"])
def test_search_finds_the_seed_of_a_preview(family, kind):
    prior, latent = fitted(family), empty_latent(320, 192, 2)
    image = run("PreviewSeed", prior=prior, latent=latent, noise_seed=1042)[:1]
    reference = image if kind == "image" else encoded(image, family)
    seed, score, sheet = run(
        "SearchSeeds", prior=prior, reference=reference, latent=latent, first_seed=1000, count=100
    )
    assert (type(seed), seed) == (int, 1042) and 0.8 < score <= 1
    assert sheet.shape[::3] == (1, 3) and sheet.shape[2] > 1000
    assert sheet.dtype == torch.float32 and sheet.min() >= 0 and sheet.max() <= 1


def test_search_refuses_a_later_picture_of_a_batch():
    latent = empty_latent(64, 64) | {"batch_index": [2]}
    with pytest.raises(ValueError, match="first picture"):
        run("SearchSeeds", prior=fitted("SD15"), reference=photo(64, 64), latent=latent)


@pytest.mark.parametrize("kind", ["image", "latent"])
def test_search_warns_of_a_featureless_reference(kind):
    def text(image):
        reference = image if kind == "image" else encoded(image)
        inputs = {"prior": fitted("SD15"), "latent": empty_latent(128, 128), "count": 10}
        return said("SearchSeeds", reference=reference, **inputs)

    torch.manual_seed(0)
    blank = torch.tensor([0.3, 0.5, 0.6]) + 0.02 * torch.randn(1, 128, 128, 3)
    cropped_away = torch.nn.functional.pad(blank, (0, 0, 64, 64))
    for image in (blank, cropped_away):
        assert "no seed is really the best" in text(image)
    assert re.fullmatch(r"Best seed: \d, with a score of 0\.\d\d", text(photo(128, 128) * 0.3))


def test_search_shows_progress_and_can_be_cancelled(cancel_when):
    prior, shown = fitted("SD15"), cancel_when(lambda done, total: done >= total / 2)
    with pytest.raises(model_management.InterruptProcessingException):
        run("SearchSeeds", prior=prior, reference=photo(64, 64), latent=empty_latent(64, 64))
    assert shown == [(50 * step, 10_000) for step in range(1, 101)]


@pytest.mark.parametrize("node", ["SearchSeeds", "PreviewSeed"])
def test_decoding_shows_progress_and_can_be_cancelled(node, cancel_when, monkeypatch):
    prior, decoded, decode = fitted("SD15"), [], VAE.decode
    monkeypatch.setattr(VAE, "decode", lambda vae, x: decoded.append(x) or decode(vae, x))
    shown = cancel_when(lambda done, total: (done, total) == (2, 6))
    search = {"reference": encoded(photo(512, 512)), "count": 10} if node == "SearchSeeds" else {}
    with pytest.raises(model_management.InterruptProcessingException):
        run(node, prior=prior, latent=empty_latent(512, 512, 6), **search)
    assert shown[-2:] == [(1, 6), (2, 6)]
    side = 32 if search else 64  # a sheet needs no more
    assert [x.shape for x in decoded] == [(1, 4, side, side)] * 2
