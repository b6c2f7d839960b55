"""The options that give a series of pictures one treatment."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from file_samples import noisy, with_noise
from PIL import Image

import patchpca


def save(name, pixels):
    Path(name).parent.mkdir(exist_ok=True)
    Image.fromarray(pixels).save(name)


def load(name):
    with Image.open(name) as image:
        return np.asarray(image)


@pytest.mark.parametrize("options", [{"chroma": 0.2}, {"grain": 0.3}], ids=str)
def test_chroma_and_grain_mirror_the_function(denoise, options):
    image = noisy(32, 40, 3)
    save("a.png", image)
    denoise("a.png", "b.png", *(f"--{name}={value}" for name, value in options.items()))
    np.testing.assert_array_equal(load("b.png"), patchpca.denoise(image, **options))
    assert (load("b.png") != patchpca.denoise(image)).any()


@pytest.mark.parametrize("samples", [(), (2,), (3,), (4,)])
def test_saved_profile_and_reference_give_the_estimates_result(denoise, samples):
    save("a.png", noisy(64, 64, *samples))
    denoise("a.png", "estimated.png", "--save-noise", "noise.json")
    for reference in ("noise.json", "a.png"):
        assert (
            f"from {reference})"
            in denoise("a.png", "b.png", "--noise", reference, "--overwrite").out
        )
        np.testing.assert_array_equal(load("b.png"), load("estimated.png"))


def test_series_gets_the_references_noise(denoise):
    reference = with_noise(np.full((64, 64, 3), 128), 3, np.uint8)
    images = {"a.png": noisy(32, 40, 3), "b.png": noisy(48, 24, 3, seed=1)}
    save("reference.png", reference)
    for name, image in images.items():
        save(f"in/{name}", image)
    denoise("in", "out", "--noise", "reference.png", "--save-noise", "noise.json")
    for noise in (patchpca.estimate_noise(reference), patchpca.Noise.load("noise.json")):
        for name, image in images.items():
            np.testing.assert_array_equal(load(f"out/{name}"), patchpca.denoise(image, noise))


@pytest.mark.parametrize("extension", ["tif", "npy"])
def test_each_channel_of_a_stack_keeps_its_own_noise(denoise, refuse, extension):
    def stack(name, planes, sigmas):
        shape = (planes, len(sigmas), 64, 64)
        array = with_noise(np.full(shape, 5000), np.reshape(sigmas, (-1, 1, 1)), np.uint16)
        tifffile.imwrite(f"{name}.tif", array, imagej=True, metadata={"axes": "ZCYX"})
        np.save(f"{name}.npy", array)
        return array

    stack("a", 3, [20, 400])
    other = stack("b", 2, [100, 100])
    stack("c", 2, [100, 100, 100])
    flags = ["--axes", "ZCYX"] * (extension == "npy")
    denoise(f"a.{extension}", "a2.npy", "--save-noise", "noise.json", *flags)
    denoise(f"b.{extension}", "b2.npy", "--noise", "noise.json", *flags)
    noise = patchpca.Noise.load("noise.json")
    assert [plane.sigma for plane in noise.planes.flat] == pytest.approx([20, 400], 0.15)
    np.testing.assert_array_equal(
        np.load("b2.npy"), patchpca.denoise(other, noise, channel_axis=None)
    )
    assert "3 channels" in refuse(f"c.{extension}", "c2.npy", "--noise", "noise.json", *flags)


def test_sensors_profile_suits_any_channels(denoise):
    noise, image = patchpca.Noise.from_sensor(gain=0.8), noisy(32, 40, 3)
    noise.save("sensor.json")
    save("a.png", image)
    denoise("a.png", "b.png", "--noise", "sensor.json")
    np.testing.assert_array_equal(load("b.png"), patchpca.denoise(image, noise))


def test_profile_of_other_samples_is_refused(denoise, refuse):
    save("a.png", noisy(32, 32))
    save("deep.png", noisy(32, 32, dtype=np.uint16))
    save("colour.png", noisy(32, 32, 3))
    denoise("a.png", "b.png", "--save-noise", "noise.json")
    for reference in ("noise.json", "a.png"):
        assert "measured on uint8" in refuse("deep.png", "c.png", "--noise", reference)
        assert "3 channels" in refuse("colour.png", "c.png", "--noise", reference)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--chroma", "-1"], "--chroma"),
        (["--grain", "1.5"], "--grain"),
        (["--noise", "in/a.png", "--sigma", "3"], "not both"),
        (["--noise", "gone.json"], "gone.json"),
        (["--noise", "old.json"], "old.json"),
        (["--noise", "broken.png"], "broken.png"),
        (["--save-noise", "old.json"], "--overwrite"),
        (["--save-noise", "new.json"], "one input"),
        (["--save-noise", "new.png"], "must end in"),
        (["--save-noise", "new.json", "--sigma", "3"], "--sigma"),
    ],
)
def test_bad_options(refuse, options, cause):
    for name in ("in/a.png", "in/b.png"):
        save(name, noisy(16, 16))
    for name in ("old.json", "broken.png"):
        Path(name).write_text("precious")
    assert cause in refuse("in", "out", *options)
