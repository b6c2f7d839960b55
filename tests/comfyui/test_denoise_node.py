import re
import sys

import pytest
import torch
from comfy import model_management
from comfy_cases import photo, run, said

import patchpca


def noisy(clean, sigma=20):
    return (clean + torch.randn(clean.shape) * sigma / 255).clamp(0, 1)


def error(image, clean):
    return (image.float() - clean).square().mean().sqrt()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_result_is_a_cleaner_image(dtype):
    clean = photo(160, 128).expand(2, -1, -1, -1)
    image = noisy(clean).to(dtype)
    before = image.clone()
    out = run("Denoise", image=image)
    assert (out.shape, out.dtype, out.is_contiguous()) == (image.shape, dtype, True)
    assert out.min() >= 0 and out.max() <= 1
    assert error(out, clean) < 0.7 * error(image, clean)
    assert torch.equal(image, before)


@pytest.mark.parametrize("sigma", [0.0, 20.0])
def test_widgets_mean_what_the_arguments_of_denoise_do(sigma):
    image = noisy(photo(64, 48))
    options = {"strength": 1.2, "chroma": 1.5, "grain": 0.25, "quality": "fast"}
    expected = patchpca.denoise(image[0].numpy(), sigma / 255 or None, **options).clip(0, 1)
    out = run("Denoise", image=image, sigma=sigma, **options)
    torch.testing.assert_close(out[0], torch.from_numpy(expected))


@pytest.mark.parametrize("video", [False, True])
@pytest.mark.parametrize("channels", [1, 4])
def test_grey_and_alpha(channels, video):
    if video:
        pytest.importorskip("cv2")
    clean = torch.nn.functional.pad(photo(96, 96), (0, 1), value=0.5)[..., :channels].expand(
        2, -1, -1, -1
    )
    image = noisy(clean)
    out = run("Denoise", image=image, video=video, sigma=20.0)
    assert torch.equal(out[..., 3:], image[..., 3:])
    assert error(out[..., :3], clean[..., :3]) < 0.8 * error(image[..., :3], clean[..., :3])


def test_light_above_white_is_kept():
    clean = 4 * photo(64, 64)
    image = clean + 0.1 * torch.randn(clean.shape)
    assert error(run("Denoise", image=image, sigma=25.5), clean) < 0.1


def test_a_video_gains_from_its_other_frames():
    pytest.importorskip("cv2")
    clean = photo(96, 64).expand(8, -1, -1, -1)
    image = noisy(clean)
    alone, together = (run("Denoise", image=image, video=v, sigma=20.0) for v in (False, True))
    assert error(together, clean) < 0.8 * error(alone, clean)
    assert together.min() >= 0 and together.max() <= 1


def test_a_video_without_opencv_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(ImportError, match="pip install opencv-python-headless"):
        run("Denoise", image=torch.rand(2, 16, 16, 3), video=True)


@pytest.mark.parametrize("video", [False, True])
@pytest.mark.parametrize("channels, strength", [(1, 1.0), (3, 1.0), (4, 1.0), (3, 0.0)])
def test_the_bar_fills_once(cancel_when, video, channels, strength):
    if video:
        pytest.importorskip("cv2")
    shown = cancel_when(lambda done, total: False)
    run("Denoise", image=torch.rand(5, 16, 24, channels), video=video, strength=strength)
    assert len(shown) > 1 and shown == sorted(set(shown)) and shown[-1] == (5 * 16 * 24,) * 2


@pytest.mark.parametrize("video, shape", [(False, (1, 512, 512, 3)), (True, (12, 32, 32, 3))])
def test_a_cancel_is_heard_within_a_picture_or_video(cancel_when, monkeypatch, video, shape):
    if video:
        pytest.importorskip("cv2")
    monkeypatch.setattr("patchpca.arrays.pictures.CPU_TILE", 2**16)
    shown = cancel_when(lambda done, total: True)
    with pytest.raises(model_management.InterruptProcessingException):
        run("Denoise", image=torch.rand(shape), sigma=10.0, video=video)
    ((done, total),) = shown
    assert done <= total / 4


@pytest.mark.parametrize("video, sigmas", [(False, [12]), (False, [8, 20]), (True, [12] * 3)])
def test_the_noise_that_was_found_is_shown(video, sigmas):
    if video:
        pytest.importorskip("cv2")
    torch.manual_seed(0)
    image = torch.cat([noisy(0.3 + 0.4 * photo(128, 128), sigma) for sigma in sigmas])
    shown = re.findall(r"[\d.]+", said("Denoise", image=image, video=video))
    assert list(map(float, shown)) == pytest.approx(sorted(set(sigmas)), rel=0.15)
    assert said("Denoise", image=image, video=video, sigma=5.0) == ""
