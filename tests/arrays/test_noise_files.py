"""`Noise` as an object: saving and loading it, a sensor's calibration, and how it prints."""

import json
from pathlib import Path

import numpy as np
import pytest
from array_cases import blotchy, noisy_photo, photo, psnr, white

from patchpca import Noise, denoise, estimate_noise

FORMAT_1 = Path(__file__).parents[1] / "models/formats/noise-1.json"
FORMAT_2 = FORMAT_1.with_name("noise-2.json")


@pytest.mark.parametrize("options", [{}, {"color": False}, {"channel_axis": None}])
def test_a_saved_noise_gives_the_same_bits(options, tmp_path):
    image = (photo(3, 64) + 30 * blotchy((64, 64, 3))).clip(0, 255)
    estimate_noise(image, **options).save(tmp_path / "noise.json")
    loaded = Noise.load(tmp_path / "noise.json")
    np.testing.assert_array_equal(denoise(image, loaded, **options), denoise(image, **options))


def test_a_file_of_format_1_opens_whole(tmp_path):
    noise = Noise.load(FORMAT_1)
    (plane,), (saved,) = noise.planes, json.loads(FORMAT_1.read_text())["planes"]
    assert (noise.joint, noise.sigma, list(plane.limits)) == (3, saved["sigma"], saved["limits"])
    assert (plane.spectrum.tolist(), plane.gains.tolist()) == (saved["spectrum"], saved["gains"])
    assert [np.asarray(part).tolist() for part in plane.curve] == list(saved["curve"].values())
    assert plane.level_map is None


def test_a_file_of_format_2_opens_whole(tmp_path):
    Noise.load(FORMAT_2).save(tmp_path / "again.json")
    again, saved = (json.loads(one.read_text()) for one in (tmp_path / "again.json", FORMAT_2))
    for plane, entry in zip(again["planes"], saved["planes"], strict=True):
        assert plane.items() >= entry.items()
    assert Noise.load(FORMAT_2).planes[0].level_map.size == (48, 64)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again_opens(encoding, tmp_path):
    text = json.dumps(json.loads(FORMAT_1.read_text()), indent=2).replace("\n", "\r\n")
    (tmp_path / "noise.json").write_text(text, encoding)
    assert Noise.load(tmp_path / "noise.json").sigma == Noise.load(FORMAT_1).sigma


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 3}, "noise format 3.*upgrade"),
        ({"kind": "other"}, "not a patchpca noise file"),
        ({"shape": [2]}, '"shape"'),
        ({"sigma": -1}, '"sigma"'),
        ({"sigma": float("nan")}, '"sigma"'),
        ({"sigma": "1,5"}, '"sigma"'),
        ({"gains": [1, 1]}, '"gains"'),
        ({"curve": {"brightness": [2, 1], "variance": [1, 1], "slope": 0}}, '"brightness"'),
        ({"limits": [5, 5]}, '"limits"'),
        ({"level_map": {"factors": [1, 2], "size": [8, 8]}}, '"factors"'),
        ({"level_map": {"factors": [[1, 0]], "size": [8, 8]}}, '"factors"'),
        ({"level_map": {"factors": [[1, 2]]}}, '"size"'),
        ({"logarithm": {"knee": 0, "noise": {"sigma": 1}}}, '"knee"'),
        ({"logarithm": {"knee": 1, "noise": 3}}, '"sigma"'),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(change, message, tmp_path):
    content = json.loads(FORMAT_1.read_text())
    (content if change.keys() <= content.keys() else content["planes"][0]).update(change)
    (tmp_path / "noise.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=message):
        Noise.load(tmp_path / "noise.json")


@pytest.mark.parametrize("channels", [1, 3])
def test_a_sensors_calibration_beats_one_sigma(channels, tmp_path):
    clean, random = photo(channels) ** 2 / 100, np.random.default_rng(0)
    frame = 4 * random.poisson(clean / 4) + 100 + random.normal(0, 3, clean.shape)
    Noise.from_sensor(4, offset=100, read=3).save(tmp_path / "sensor.json")
    result = denoise(frame, Noise.load(tmp_path / "sensor.json")) - 100
    assert psnr(result, clean) > psnr(denoise(frame, np.std(frame - clean)) - 100, clean) + 0.3


def test_a_sensor_with_only_read_noise_is_white():
    image = noisy_photo(1, 48)
    np.testing.assert_array_equal(denoise(image, Noise.from_sensor(0, read=9)), denoise(image, 9))


@pytest.mark.parametrize("arguments", [(-1,), (1, np.nan), (1, 0, -2), ("2",)])
def test_a_calibration_must_make_sense(arguments):
    with pytest.raises(ValueError, match="must be"):
        Noise.from_sensor(*arguments)


def test_several_planes_show_their_range():
    noise = estimate_noise(white((128, 128, 2)) * np.float32([1, 7]))
    low, high = (plane.sigma for plane in noise.planes)
    assert f"from {low:.4g} to {high:.4g} over 2 planes" in repr(noise)
