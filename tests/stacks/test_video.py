import io

import numpy as np
import pytest
import torch
from scipy.ndimage import fourier_shift, gaussian_filter, map_coordinates, rotate
from stack_cases import crop, gain, pan, rms, spots, with_noise

from patchpca import AdaptivePatchPCA, denoise, estimate_noise
from patchpca.noise.bands import white_spectrum
from patchpca.noise.description import PlaneNoise
from patchpca.stacks import denoise_frames, linked
from patchpca.stacks.blending import blend
from patchpca.stacks.video import Video

pytest.importorskip("cv2")


def both_ways(noisy):
    channel_axis = -1 if noisy.ndim == 4 else None
    return denoise(noisy, time_axis=0), denoise(noisy, channel_axis=channel_axis)


def test_a_still_scene_does_not_flicker():
    textured = np.stack([pan(16, 0, name="gravel")] * 3, -1)
    for clean in (pan(16, 0, name="astronaut"), textured):
        joint, alone = both_ways(with_noise(clean))
        assert rms(np.diff(joint, axis=0)) < rms(np.diff(alone, axis=0)) / 4


def test_a_flat_scene_is_smoother_than_frame_by_frame():
    joint, alone = both_ways(with_noise(np.full((12, 64, 64), 100, np.float32)))
    assert joint.std() < alone.std()


@pytest.mark.parametrize(("step", "least"), [(1, 2), (7, 1), (30, -0.15)])
def test_motion_is_followed_or_does_no_harm(step, least):
    clean = pan(9, step, 96)
    assert gain(*both_ways(with_noise(clean)), clean) > least


def fabric(step, frames=18):
    """A pan over a texture that a single frame shows as noise."""
    cloth = np.fft.fft2(with_noise(np.full((161, 161), 128.0), 25, seed=7))
    moved = [fourier_shift(cloth, (step * t / 2, step * t)) for t in range(frames)]
    return np.fft.ifft2(moved).real[:, :96, :96].astype(np.float32)


@pytest.mark.parametrize("step", [0, 2, 3.3, 11])
def test_texture_that_persists_is_not_taken_for_noise(step):
    noisy = with_noise(clean := fabric(step), 6)
    assert estimate_noise(noisy, channel_axis=None).sigma > 12
    found, given = (denoise(noisy, sigma, time_axis=0) for sigma in (None, 6))
    assert min(map(gain, found, noisy, clean)) > 0 and gain(found, given, clean) > -0.5


@pytest.mark.parametrize("axis", ["time_axis", "z_axis"])
@pytest.mark.parametrize("size", [(16, 16), (24, 90)])
def test_texture_is_kept_in_layers_that_are_too_small_to_be_aligned(axis, size):
    clean = fabric(0)[:, : size[0], : size[1]]
    noisy = with_noise(clean, 4)
    assert gain(denoise(noisy, **{axis: 0}), noisy, clean) > 2


@pytest.mark.parametrize("ground", [0, 5])
def test_the_noise_of_bright_spots_that_persist_is_still_removed(ground):
    clean = 200 * spots() + ground
    noisy = np.random.default_rng(0).poisson(clean).astype(np.float32)
    assert gain(*both_ways(noisy), clean) > 2


@pytest.mark.parametrize("step", [12, 15, 18])
@pytest.mark.parametrize("name", ["grass", "gravel"])
def test_a_far_frame_that_a_fast_pan_has_left_behind_adds_no_noise(name, step):
    clean = np.stack([crop(330, step * t, 144, name) for t in range(16)])
    noisy = with_noise(clean, 2)
    assert gain(denoise(noisy, time_axis=0), noisy, clean) > 0


def test_a_clean_pan_is_copied():
    for clean in (fabric(2, 8).round().clip(0, 255).astype(np.uint8), pan(8, 1, 96)):
        np.testing.assert_array_equal(denoise(clean, time_axis=0), clean)


def test_texture_that_turns_is_not_taken_for_noise():
    turned = [rotate(crop(100, 100, 128, "gravel"), t / 2, reshape=False) for t in range(10)]
    noisy = with_noise(clean := np.stack(turned)[:, 16:-16, 16:-16], 2)
    assert rms(denoise(noisy, time_axis=0) - clean) < 0.8 * rms(noisy - clean)


def with_grain(clean, sigma, width, rng=None):
    white = (rng or np.random.default_rng(0)).normal(size=clean.shape)
    grain = gaussian_filter(white, (0, width, width))
    return clean + sigma * grain / grain.std()


def turned(y, x, angle):
    return y * np.cos(angle) + x * np.sin(angle), x * np.cos(angle) - y * np.sin(angle)


MOTIONS = {
    "zoom": lambda y, x, t: (y * 1.05 ** (t - 8), x * 1.05 ** (t - 8)),
    "turn": lambda y, x, t: turned(y, x, t / 12),
    "parallax": lambda y, x, t: (y, x + t * (y + 90) / 12),
    "whip pan": lambda y, x, t: (y, x + 73 * t),
    "no overlap": lambda y, x, t: (y + 37 * t, x + 211 * t),
}


@pytest.mark.parametrize("motion", MOTIONS)
@pytest.mark.parametrize("name", ["grass", "gravel", "camera"])
def test_motion_that_a_shift_cannot_follow_is_not_taken_for_noise(name, motion):
    places = [np.add(MOTIONS[motion](*np.mgrid[-88:88, -88:88], t), 256) for t in range(10)]
    clean = np.stack([map_coordinates(crop(0, 0, 512, name), at, mode="wrap") for at in places])
    noisy = with_noise(clean, 2)
    assert gain(denoise(noisy, time_axis=0), noisy, clean) > -0.1


def test_frames_that_are_too_small_to_align_keep_their_texture():
    noisy = with_noise(clean := np.stack([crop(200, 4 * t, 24, "gravel") for t in range(16)]), 2)
    assert gain(denoise(noisy, time_axis=0), noisy, clean) > -0.1


@pytest.mark.parametrize("name", ["moon", "brick", "gravel"])
def test_coarse_grain_is_removed_from_a_still_scene_of_even_brightness(name):
    noisy = with_grain(clean := pan(12, 0, 192, name), 8, 1.5)
    assert gain(denoise(noisy, time_axis=0), noisy, clean) > 3


@pytest.mark.parametrize("scale", [1e-30, 1e200])
def test_frames_are_aligned_at_any_scale(scale):
    noisy = with_noise(fabric(2, 8), 5).astype(np.float64)
    assert rms(denoise(noisy * scale, time_axis=0) / scale - denoise(noisy, time_axis=0)) < 0.1


def test_a_clipped_sky_does_not_hide_the_grain_below_it():
    clean = pan(12, 1, 192, "astronaut")[..., 1] / 2
    noisy = with_grain(clean, 7, 1.5)
    clean[:, :69] = noisy[:, :69] = 255
    coded = through_h264(noisy, 23)
    assert gain(denoise(coded, time_axis=0), coded, clean) > 2.5


@pytest.mark.parametrize("step", [1.5, 5])
@pytest.mark.parametrize("photons", [10, 50])
def test_a_dense_crowd_of_moving_spots_is_not_taken_for_grain(photons, step):
    rng, points = np.random.default_rng(3), np.zeros((16, 192, 192))
    paths = rng.uniform(0, 192, (2, 1, 2500)) + rng.normal(0, step, (2, 16, 2500)).cumsum(1)
    np.add.at(points, (np.arange(16)[:, None], *paths.round().astype(int) % 192), 200)
    ground = gaussian_filter(crop(side=192), 4) / 3
    clean = photons * (gaussian_filter(points, (0, 1.3, 1.3), mode="wrap") + ground + 20)
    noisy = rng.poisson(clean).astype(np.float32)
    assert gain(denoise(noisy, time_axis=0), noisy, clean) > 2


@pytest.mark.parametrize("share", [0.003, 0.015])
def test_scattered_rain_is_kept(share):
    drops = 250.0 * (np.random.default_rng(5).random((12, 192, 192)) < share)
    noisy = with_noise(clean := pan(12, 1, 192) + gaussian_filter(drops, (0, 3, 0.6)), 2)
    assert gain(denoise(noisy, time_axis=0), noisy, clean) > -0.1


@pytest.mark.parametrize("photons", [0.5, 2])
def test_blurred_photon_counts_are_not_taken_for_spots(photons):
    light = pan(12, 1, 128) / pan(12, 1, 128).mean() * photons
    counts = np.random.default_rng(0).poisson(light).astype(np.float32)
    noisy, clean = (gaussian_filter(one, (0, 0.6, 0.6)) for one in (counts, light))
    assert gain(denoise(noisy, time_axis=0), noisy, clean) > 8


def test_flickering_light_does_not_hide_coarse_grain():
    rng = np.random.default_rng(0)
    clean = pan(12, 1, 192) + rng.normal(0, 12, (12, 1, 1))
    noisy = with_grain(clean, 8, 2, rng)
    assert gain(denoise(noisy, time_axis=0), noisy, clean) > 3


@pytest.mark.parametrize("index", [0, 7])
def test_a_clean_frame_is_not_blamed_for_the_noise_of_its_neighbours(index):
    noisy = with_noise(clean := pan(12, 1, 96), 10)
    noisy[index] = clean[index]
    assert rms(denoise(noisy, time_axis=0)[index] - clean[index]) < 1


def test_a_stream_and_chunks_find_the_same_texture():
    da = pytest.importorskip("dask.array")
    noisy, options = with_noise(fabric(2), 6), {"quality": "fast"}
    wanted = denoise(noisy, time_axis=0, **options)
    np.testing.assert_array_equal(list(denoise_frames(iter(noisy), **options)), wanted)
    lazy = denoise(da.from_array(noisy, (5, 50, 50)), time_axis=0, **options)
    np.testing.assert_allclose(lazy.compute(), wanted, atol=2e-3)


def through_h264(clip, crf):
    av = pytest.importorskip("av")
    file, (_, height, width) = io.BytesIO(), clip.shape
    with av.open(file, "w", "mp4") as output:
        options = {"crf": str(crf), "threads": "1"}
        stream = output.add_stream("libx264", 25, options, width=width, height=height)
        for luma in clip.round().clip(0, 255).astype(np.uint8):
            planes = np.vstack([luma, np.full_like(luma[::2], 128)])
            output.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
        output.mux(stream.encode())
    with av.open(io.BytesIO(file.getvalue())) as video:
        return np.stack([frame.to_ndarray()[:height] for frame in video.decode()])


def test_noise_that_a_codec_has_blurred_is_found_by_its_changing():
    clean = pan(12, 1, 192, "astronaut")[..., 1]
    joint, alone = both_ways(coded := through_h264(with_noise(clean, 12), 28))
    assert gain(joint, coded, clean) > 1 + gain(alone, coded, clean)
    coded = through_h264(clean, 28)
    assert gain(denoise(coded, time_axis=0), coded, clean) > -0.1


def test_coarse_grain_that_is_new_in_every_frame_is_measured_and_removed():
    clean = pan(10, 1, 192, "astronaut")[..., 1]
    grain = gaussian_filter(with_noise(0 * clean), (0, 1.5, 1.5))
    noise = estimate_noise(noisy := clean + 7 * grain / grain.std(), time_axis=0)
    assert noise.sigma == pytest.approx(7, rel=0.3)
    assert gain(denoise(noisy, noise, time_axis=0), noisy, clean) > 3


def test_grain_that_is_only_slowly_renewed_is_measured_in_a_far_frame():
    clean = pan(16, 0, 192, "astronaut")[..., 1]
    grain = gaussian_filter(with_noise(0 * clean), (0, 1.5, 1.5))
    grain *= 7 / grain.std()
    fresh = estimate_noise(clean + grain, time_axis=0).sigma
    for index in range(1, len(grain)):
        grain[index] = 0.7 * grain[index - 1] + 0.71 * grain[index]
    assert estimate_noise(clean + grain, time_axis=0).sigma > 0.75 * fresh


@pytest.mark.parametrize(("estimate", "wanted"), [(3, 10), (6, 6), (11, 11)])
def test_a_steady_white_estimate_stands_unless_it_is_far_too_low(estimate, wanted, monkeypatch):
    noise = PlaneNoise(estimate, white_spectrum(1))
    monkeypatch.setattr(linked, "estimate_from", lambda *_: noise)
    found = estimate_noise(with_noise(pan(10, 1, 192), 10), time_axis=0)
    assert found.sigma == pytest.approx(wanted, rel=0.15)


@pytest.mark.parametrize("size", [(1, 1), (3, 150), (150, 5), (47, 143), (145, 600)])
@pytest.mark.parametrize("quality", ["balanced", "best"])
def test_motion_is_searched_in_frames_of_any_shape(size, quality):
    noisy = with_noise(np.full((3, *size), 100, np.float32))
    result = denoise(noisy, 20, time_axis=0, quality=quality, channel_axis=None)
    assert np.isfinite(result).all() and rms(result - 100) <= rms(noisy - 100)


def test_frames_in_which_a_codec_hides_less_noise_share_the_raised_estimate(monkeypatch):
    estimates = [PlaneNoise(sigma, white_spectrum(1)) for sigma in [2] * 4 + [8.5] + [3] * 5]
    monkeypatch.setattr(Video, "estimates", lambda *_: np.array(estimates))
    noisy = with_noise(pan(10, 1, 192), 10)
    (noise,) = set(estimate_noise(noisy, time_axis=0).planes.ravel())
    assert noise.sigma == pytest.approx(10, rel=0.15)


def test_a_step_in_the_noise_at_the_end_of_a_group_is_followed():
    sigma = np.where(np.arange(24) < 16, 20, 2)[:, None, None]
    noisy = with_noise(clean := pan(24, 1), sigma)
    joint, alone = both_ways(noisy)
    assert min(map(gain, joint, alone, clean)) > -0.1


def test_water_beside_still_ground_is_not_taken_for_noise():
    clean = gaussian_filter(with_noise(np.zeros((10, 192, 192), np.float32), 1), (1.2, 2, 4))
    clean = 128 + 25 * clean / clean.std()
    clean[:, :96] = crop(side=192, name="gravel")[:96]
    assert rms(denoise(clean, time_axis=0) - clean) < 2


@pytest.mark.parametrize("copies", [2, 16])
def test_noise_that_frames_repeat_is_still_removed(copies):
    clean = pan(16, 0)
    noisy = with_noise(clean)[::copies].repeat(copies, 0)
    noise = estimate_noise(noisy, time_axis=0)
    assert noise.sigma == pytest.approx(20, rel=0.15)
    joint, alone = denoise(noisy, time_axis=0), denoise(noisy, noise, channel_axis=None)
    assert gain(joint, alone, clean) > (2 if copies == 2 else -0.01)


def test_a_cut_and_a_flash_leave_no_ghost():
    clean = np.concatenate([pan(7, 1), pan(7, 1, name="astronaut")[..., 0]])
    clean[3] = 1.5 * clean[3] + 40
    noisy = with_noise(clean)
    joint, alone = both_ways(noisy)
    assert min(map(gain, joint, alone, clean)) > -0.1
    np.testing.assert_allclose(joint.mean((1, 2)), noisy.mean((1, 2)), atol=0.1)


@pytest.mark.parametrize(("peak", "width"), [(80, 1.5), (200, 1), (50, 4)])
def test_a_spot_in_one_frame_keeps_its_brightness_and_leaves_no_ghost(peak, width):
    line = np.exp(-0.5 * ((np.arange(64) - 20) / width) ** 2)
    spot = (peak * np.outer(line, line)).astype(np.float32)
    without = with_noise(np.stack([crop(20, 300)] * 12), 15)
    noisy = without.copy()
    noisy[5] += spot
    shares = (denoise(noisy, time_axis=0) - denoise(without, time_axis=0)) * spot
    shares = shares.sum((1, 2)) / np.square(spot).sum()
    alone = ((denoise(noisy[5]) - denoise(without[5])) * spot).sum() / np.square(spot).sum()
    assert shares[5] > alone - 0.08
    assert np.abs(np.delete(shares, 5)).max() < 0.04


def test_a_flash_that_is_fainter_than_the_noise_of_a_pixel_keeps_its_height():
    cell, flashes = np.hypot(*np.ogrid[-21:27, -30:18]) < 7, np.arange(36) % 9 == 4
    clean = (50 + cell * (60 + 8.0 * flashes[:, None, None])).astype(np.float32)
    trace = denoise(with_noise(clean, 12), time_axis=0)[:, cell].mean(1)
    assert trace[flashes].mean() - np.median(trace) > 0.7 * 8


@pytest.mark.parametrize(("channels", "dtype"), [((), ">u2"), ((2,), "f4"), ((4,), "u1")])
def test_a_stream_gives_what_the_array_does(channels, dtype):
    clean = np.multiply.outer(pan(21, 1, 32), np.ones(channels, np.float32))
    noisy = with_noise(clean).clip(0, 255).astype(dtype)
    options = {"quality": "fast", "color": channels == (4,) or "auto"}
    frames = list(denoise_frames(iter(noisy), **options))
    assert frames[0].dtype == dtype
    np.testing.assert_array_equal(frames, denoise(noisy, time_axis=0, **options))


@pytest.mark.parametrize("quality", ["balanced", "best"])
def test_rounding_in_the_model_changes_no_decision(quality, monkeypatch):
    """A GPU's arithmetic is about as coarse as this, which would turn a search the other way."""
    scene = np.stack([rotate(crop(60, 150, 128), 1.5 * t, reshape=False) for t in range(8)])
    noisy = with_noise(scene[:, 16:-17, 16:-18])
    wanted = denoise(noisy, 20, time_axis=0, quality=quality)
    plain = denoise(noisy, 20, time_axis=0, quality=quality, backend="torch")
    np.testing.assert_allclose(plain, wanted, atol=2e-3)
    exact = AdaptivePatchPCA.on_read

    def coarse(*operands):
        result = exact(*operands)
        return result + 0.01 * (1e3 * result).sin()

    monkeypatch.setattr(AdaptivePatchPCA, "on_read", coarse)
    assert 0 < np.abs(denoise(noisy, 20, time_axis=0, quality=quality) - wanted).max() < 0.2


def test_neither_threads_nor_a_missing_kernel_change_the_result(monkeypatch):
    noisy, before, results = with_noise(pan(9, 3, 75, "astronaut")), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(denoise(noisy, 20, time_axis=0))
    finally:
        torch.set_num_threads(before)
    np.testing.assert_array_equal(*results)
    monkeypatch.delitem(blend.kernels, "simd")
    np.testing.assert_allclose(denoise(noisy, 20, time_axis=0), results[0], atol=0.02)


def test_no_strength_copies_the_frames_without_looking_at_them(monkeypatch):
    monkeypatch.setattr(Video, "samples", None)
    noisy = with_noise(pan(3, 1, 32))
    for result in (denoise(noisy, time_axis=0, strength=0), denoise_frames(noisy, strength=0)):
        frames = list(result)
        np.testing.assert_array_equal(frames, noisy)
        assert not np.shares_memory(frames[0], noisy)


def test_a_stream_holds_few_frames_and_copies_them():
    noisy, buffer, read = with_noise(pan(40, 1, 16)), np.empty((16, 16), np.float32), []

    def frames():
        for frame in noisy:
            buffer[:] = frame
            read.append(None)
            yield buffer

    wanted = denoise(noisy, 20, time_axis=0, quality="fast")
    for done, frame in enumerate(denoise_frames(frames(), 20, quality="fast")):
        assert len(read) - done <= 24
        np.testing.assert_array_equal(frame, wanted[done])
    assert done == 39


def test_a_stream_ignores_autocast_and_leaves_it_on():
    noisy = with_noise(pan(6, 1, 32))
    wanted = denoise(noisy, time_axis=0)
    with torch.autocast("cpu"):
        for frame, own in zip(denoise_frames(iter(noisy)), wanted, strict=True):
            assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == torch.bfloat16
            np.testing.assert_array_equal(frame, own)


def test_a_stream_may_be_empty_and_must_not_change_its_shape():
    assert not list(denoise_frames([]))
    with pytest.raises(ValueError, match="frame 1 is"):
        list(denoise_frames([np.zeros((8, 8)), np.zeros((8, 9))]))
