import os

import pytest
import torch
from comfy_cases import VAE, Model, ShippedVAE, empty_latent, execute, fitted, run, said, scenes
from safetensors.torch import save

from patchpca import PatchPCA, diffusion
from patchpca.comfyui.priors import LoadPrior
from patchpca.diffusion.autocovariance import stationary_moments
from patchpca.diffusion.networks import load_vae


def choices():
    return LoadPrior.INPUT_TYPES()["required"]["prior_name"][0]


@pytest.mark.parametrize("family, name", [("SD15", "sd-vae"), ("SDXL", "sdxl-vae")])
@pytest.mark.parametrize("with_model", [True, False])
def test_stable_diffusion_needs_no_fit(family, name, with_model):
    vae, model = ShippedVAE(family), {"model": Model(family)} if with_model else {}
    if family == "SDXL":
        vae.answer *= 0.88  # in bfloat16 it is at about 0.92 of its length
    for choice in ("auto", name):
        bound = run("LoadPrior", vae=vae, prior_name=choice, **model)
        assert torch.equal(bound.prior.mean, PatchPCA.load(name).mean)
        assert bound.space.scaling.family == family


@pytest.mark.parametrize("family, name", [("SD15", "sd-vae"), ("SDXL", "sdxl-vae")])
def test_the_real_vaes_are_recognised_by_their_unscaled_latents(family, name):
    pytest.importorskip("diffusers")
    prior = PatchPCA.load(name)
    try:
        real = load_vae(prior.metadata["vae"])
    except OSError as error:
        pytest.skip(f"cannot download the VAE: {str(error).splitlines()[0]}")
    vae = VAE(family)
    vae.encode = lambda pixels: real.encode(pixels.movedim(-1, 1) * 2 - 1).latent_dist.mode()
    for model in ({"model": Model(family)}, {}):
        assert run("LoadPrior", vae=vae, **model).prior.metadata == prior.metadata


@pytest.mark.parametrize("family", ["SDXL", "Flux"])
def test_a_prior_of_another_model_is_refused(family):
    vae = ShippedVAE(family) if family == "SDXL" else VAE(family)
    with pytest.raises(ValueError, match=f"fitted for the VAE '.*sd-vae.*', and this {family} "):
        run("LoadPrior", model=Model(family), vae=vae, prior_name="sd-vae")


@pytest.mark.parametrize("node", ["LoadPrior", "FitPrior"])
@pytest.mark.parametrize(
    "model, vae, message",
    [
        ("SDXL", "SD15", "it is for SD15, and the model is SDXL"),
        ("SD15", "SDXL", "it is for SDXL, and the model is SD15"),
        ("Flux", "SD15", "it makes 4 channels, and the model's Flux latents have 16"),
        ("StableAudio1", "SD15", "StableAudio1 latents, which are not pictures"),
        ("SD15", None, "holds no VAE"),
    ],
)
def test_a_vae_of_another_model_is_refused(node, model, vae, message):
    images = {"images": scenes(1, 64)} if node == "FitPrior" else {}
    with pytest.raises(ValueError, match=message):
        run(node, model=Model(model), vae=vae and ShippedVAE(vae), **images)


def test_a_models_own_prior_can_be_chosen_for_a_vae_that_is_not_recognised(caplog):
    inputs = {"model": Model("SDXL"), "vae": VAE("SDXL")}
    with pytest.raises(ValueError, match="or choose 'sdxl-vae' if the VAE imitates"):
        run("LoadPrior", **inputs)
    bound = run("LoadPrior", prior_name="sdxl-vae", **inputs)
    assert "taken to imitate" in caplog.text
    assert torch.equal(bound.prior.mean, PatchPCA.load("sdxl-vae").mean)
    noise = run("AlignNoise", prior=bound, reference=scenes(1, 64)[0])
    assert abs(noise.generate_noise(empty_latent(128, 128)).std() - 1) < 0.1
    with pytest.raises(ValueError, match="this VAE has other latents"):
        run("LoadPrior", vae=inputs["vae"], prior_name="sdxl-vae")


def test_an_unknown_vae_leads_to_fit_prior():
    with pytest.raises(ValueError, match=r"no prior suits this Flux model.*Fit Prior"):
        run("LoadPrior", model=Model("Flux"), vae=VAE("Flux"))
    with pytest.raises(ValueError, match=r"no prior suits this VAE.*Fit Prior"):
        run("LoadPrior", vae=VAE("SD15"))
    with pytest.raises(ValueError, match="the VAE is not for pictures"):
        run("LoadPrior", vae=VAE("StableAudio1"))


def test_a_fit_describes_batches_and_lists_of_photos_as_the_model_sees_them(monkeypatch):
    shown = []
    monkeypatch.setattr("comfy.utils.on_progress", lambda done, total: shown.append(done / total))
    photos, vae = scenes(32, 128), VAE("Wan21")
    with_alpha = torch.nn.functional.pad(photos[0], (0, 1), value=1)
    doubled = photos[1].repeat_interleave(2, 1).repeat_interleave(2, 2)
    images = [with_alpha, doubled, torch.cat(photos[2:])]
    prior = run("FitPrior", model=Model("Wan21"), vae=vae, images=images, size=128).prior
    assert shown == [step / 33 for step in range(1, 34)]

    seen = torch.cat([vae.format.process_in(vae.encode(photo))[:, :, 0] for photo in photos])
    expected = PatchPCA.fit(stationary_moments(seen, prior.patch_size), prior.patch_size)
    torch.testing.assert_close(prior.mean, expected.mean, atol=0.01, rtol=0)
    torch.testing.assert_close(prior.eigenvalues[:8], expected.eigenvalues[:8], atol=0, rtol=0.01)


def test_a_fit_on_one_picture_says_how_many_would_do(caplog):
    answer = execute("FitPrior", vae=VAE("SD15"), images=scenes(1, 128), size=128)
    (bound,), (warning,) = answer["result"], answer["ui"]["text"]
    assert "there is 1, and 29 would do" in caplog.text and "29 would do" in warning
    assert run("PreviewSeed", prior=bound, latent=empty_latent(64, 64)).std() > 0.01


def small_fit(family, **inputs):
    """Three pictures keep the patches small."""
    return run("FitPrior", vae=VAE(family), images=scenes(3, 128), size=128, **inputs)


@pytest.mark.parametrize("family, axes", [("Flux", (0, 1, 2, 3)), ("Wan21", (0, 2, 3))])
def test_a_fit_without_a_model_scales_the_latents_to_unit_variance(family, axes):
    space = small_fit(family).space
    latents = space.reference(torch.cat(scenes(3, 128)), (16, 16))
    variance, mean = torch.var_mean(latents, axes, correction=0)
    assert (variance - 1).abs().max() < 1e-3 and mean.abs().max() < 1e-3


@pytest.mark.parametrize("family", ["Flux", "Wan21"])
@pytest.mark.parametrize("fitted_with_model", [True, False])
def test_a_saved_prior_loads_with_or_without_a_model(family, fitted_with_model):
    vae, model, latent = VAE(family), Model(family), empty_latent(64, 96)
    exact = small_fit(family, model=model)
    saved = exact if fitted_with_model else small_fit(family)
    run("SavePrior", prior=saved)
    for inputs, expected in [({"model": model}, exact), ({}, saved)]:
        found = run("LoadPrior", vae=vae, **inputs)
        previews = (run("PreviewSeed", prior=bound, latent=latent) for bound in (found, expected))
        torch.testing.assert_close(*previews, atol=2e-3, rtol=0)
        with pytest.raises(ValueError, match="no prior suits"):
            run("LoadPrior", vae=VAE(family, seed=1), **inputs)


def test_a_prior_fitted_with_a_model_is_refused_for_another():
    run("SavePrior", prior=small_fit("SD3", model=Model("SD3")))
    with pytest.raises(ValueError, match="no prior suits this Flux model"):
        run("LoadPrior", vae=VAE("SD3"), model=Model("Flux"))


@pytest.mark.parametrize("family", ["SD15", "SDXL", "SD3", "Flux", "Flux2"])
def test_a_prior_of_the_command_needs_no_model(comfyui, family):
    vae, path = VAE(family), comfyui / "models/patchpca/other.safetensors"
    space = diffusion.LatentSpace(
        "x", lambda x: vae.format.process_in(vae.encode(x.movedim(1, -1) / 2 + 0.5))
    )
    path.parent.mkdir(parents=True)
    pictures = torch.cat(scenes(16, 128)).movedim(-1, 1) * 2 - 1
    space.fit(pictures, 128, 1).save(path)
    found = run("LoadPrior", vae=vae).space
    torch.testing.assert_close(found.encode(pictures[0], 64), space.encode(pictures[0], 64))


def test_a_saved_prior_is_listed_found_and_never_replaced(comfyui):
    assert choices() == ["auto", "sd-vae", "sdxl-vae"]
    stamp = LoadPrior.IS_CHANGED(prior_name="auto")
    other = run("LoadPrior", model=Model("SD15"), vae=ShippedVAE("SD15"))
    for bound in (other, fitted("SD15")):
        run("SavePrior", prior=bound, filename_prefix="mine")
    (comfyui / "output/patchpca/notes.txt").touch()
    assert choices()[3:] == ["mine_00001_.safetensors", "mine_00002_.safetensors"]
    assert LoadPrior.IS_CHANGED(prior_name="auto") != stamp

    for name in ("auto", "mine_00002_.safetensors"):
        loaded = run("LoadPrior", model=Model("SD15"), vae=VAE("SD15"), prior_name=name)
        assert torch.equal(loaded.prior.eigenvalues, fitted("SD15").prior.eigenvalues)
    with pytest.raises(ValueError, match="no prior suits"):
        run("LoadPrior", model=Model("SD15"), vae=VAE("SD15", seed=1))


def test_auto_takes_the_newest_prior_that_suits_and_names_it(comfyui):
    names = ["models/patchpca/a", "output/patchpca/a", "output/patchpca/sub/b", "models/patchpca/c"]
    *files, other = (comfyui / f"{name}.safetensors" for name in names)
    for file in (*files, other):
        file.parent.mkdir(parents=True, exist_ok=True)
        fitted("Flux" if file == other else "SD15").prior.save(file)
    for newest in files:
        for file in files:
            os.utime(file, (0, 2000 if file == newest else 1000))
        assert said("LoadPrior", vae=VAE("SD15")) == f"Using {newest}"
    assert said("LoadPrior", vae=ShippedVAE("SD15")) == "Using the built-in prior sd-vae"


def test_save_prior_names_its_file_and_the_last_of_one_moment_is_the_newest(comfyui):
    for counter in (1, 2):
        file = comfyui / f"output/patchpca/prior_0000{counter}_.safetensors"
        assert said("SavePrior", prior=fitted("SD15")) == f"Saved as {file}"
        os.utime(file, (0, 0))
    assert said("LoadPrior", vae=VAE("SD15")) == f"Using {file}"


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-100],
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: save({"weight": torch.ones(3)}),
    ],
    ids=["empty", "truncated", "one bit", "another model"],
)
def test_auto_passes_over_a_damaged_file(comfyui, damage):
    run("SavePrior", prior=fitted("SD15"))
    (good,) = comfyui.rglob("*.safetensors")
    (bad := good.with_stem("torn")).write_bytes(damage(good.read_bytes()))
    warning, choice = said("LoadPrior", vae=VAE("SD15")).splitlines()
    assert warning.startswith("Warning") and str(bad) in warning and choice == f"Using {good}"
    with pytest.raises(ValueError, match="damaged"):
        run("LoadPrior", vae=VAE("SD15"), prior_name=bad.name)
    with pytest.raises(ValueError, match=r"no prior suits.*\n.*torn"):
        run("LoadPrior", vae=VAE("SD15", seed=1))
    bad.unlink()
    assert said("LoadPrior", vae=VAE("SD15")) == choice


def test_a_prior_fitted_elsewhere_loads_from_the_models_folder(comfyui):
    vae, path = VAE("SD15"), comfyui / "models/patchpca/other.safetensors"
    space = diffusion.LatentSpace("x", lambda x: vae.encode(x.movedim(1, -1) / 2 + 0.5) * 0.18215)
    path.parent.mkdir(parents=True)
    space.fit(torch.cat(scenes(64, 128)).movedim(-1, 1) * 2 - 1, 128, 3).save(path)
    assert run("LoadPrior", model=Model("SD15"), vae=vae).prior.patch_size == 3

    stamp = LoadPrior.IS_CHANGED()
    assert LoadPrior.IS_CHANGED() == stamp
    PatchPCA.load("rgb", patch_size=3).save(path)
    os.utime(path, (0, 0))
    assert LoadPrior.IS_CHANGED() != stamp
    with pytest.raises(ValueError, match="was fitted for pixels"):
        run("LoadPrior", model=Model("SD15"), vae=vae, prior_name=path.name)


def test_priors_stay_inside_their_folders(comfyui):
    with pytest.raises(Exception, match="outside the output folder"):
        run("SavePrior", prior=fitted("SD15"), filename_prefix="../../stray")
    assert not list(comfyui.rglob("*.safetensors"))

    fitted("SD15").prior.save(outside := comfyui / "outside.safetensors")
    for name in (str(outside), "../../outside.safetensors"):
        with pytest.raises(FileNotFoundError, match="no prior named"):
            run("LoadPrior", model=Model("SD15"), vae=VAE("SD15"), prior_name=name)
