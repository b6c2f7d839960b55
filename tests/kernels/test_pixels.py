"""What `read_in` finds and what `write_out` keeps, on every backend that runs without a GPU."""

import math
from contextlib import nullcontext

import emulation
import numpy as np
import pytest
import torch

from patchpca import available_backends
from patchpca.models.cascade import run_fused
from patchpca.ops import fused
from patchpca.ops.backends import Coarse, triton_launch
from patchpca.validation.models import separable_model

pytestmark = pytest.mark.xdist_group("emulator")


@pytest.fixture(
    params=["torch", "simd", pytest.param("cuda", marks=emulation.needs_compiler), "triton"]
)
def backend(request):
    name = request.param
    if name != "cuda" and (reason := available_backends()[name]):
        pytest.skip(reason)
    if name == "triton" and not triton_launch.interpreted():
        pytest.skip("needs Triton's interpreter")
    with emulation.emulated(emulation.shared_library()) if name == "cuda" else nullcontext():
        yield name


def rounded(result, *arguments, dtype=torch.int16, **options):
    out = torch.empty(result.shape, dtype=dtype)
    fused.write_out(out, torch.zeros_like(out), result, *arguments, **options)
    return out


def frames(count, side, level=0.5):
    """Like denoised frames of one faint scene: a ramp, and a little smooth noise in each."""
    noise = torch.nn.functional.interpolate(
        torch.randn(count, 1, side // 8, side // 8), scale_factor=8, mode="bilinear"
    )
    return level * (torch.linspace(0.5, 1.5, side) + 0.1 * noise)


def rms(x):
    return x.square().mean().sqrt()


def random_dither_error(result):
    """Each pixel's variance when it is rounded up with the chance of its fraction."""
    return result.frac() * (1 - result.frac())


def test_each_finding_lands_in_its_box_with_or_without_the_other_outputs(backend):
    x = torch.rand(2, 1, 70, 131).repeat(1, 2, 1, 1)
    expected = torch.zeros(2, 2, 3, dtype=torch.int16)
    x[0, :, 63, 64], expected[0, 0, 1] = 1e31, fused.HOLE
    x[0, 1, 69, 130], expected[0, 1, 2] = 2, fused.COLOUR
    x[0, :, 64, 0], expected[0, 1, 0] = math.nan, fused.HOLE
    x[1, :, 60:66, 124:130], expected[1, 0, 1] = 3, fused.FLAT  # it reaches into three more
    x[1, 1, 64:, 4:10], expected[1, 1, 0] = 3, fused.FLAT | fused.COLOUR
    x[1, :, :5, :6], x[1, :, 20:26, 128:] = 3, 3  # too short, and cut off by the edge
    read, plain = (fused.read_in(x, backend=backend, survey=asked) for asked in (True, False))
    assert torch.equal(read.findings & 7, expected) and plain.findings is None
    assert torch.equal(fused.survey(x, backend), expected)
    torch.testing.assert_close(read.means, plain.means, rtol=0, atol=0, equal_nan=True)


def test_lone_peaks_and_pairs_are_prominent_and_lines_and_corners_are_not(backend):
    x = torch.zeros(1, 2, 70, 260)
    x[0, 1, 63, 63], x[0, 0, 0, 70], x[0, 0, 68, 127:129] = 100, -50, 30
    x[0, 0, 20, 130:], x[0, 1, 30:40, 200:210], x[0, 1, 64:, 10:14] = 1000, 1000, 2**28
    found = fused.top_prominence(fused.read_in(x, backend=backend, survey=True).findings.numpy())[0]
    expected = fused.prominence(x).amax(1)
    expected = torch.nn.functional.max_pool2d(expected, 64, ceil_mode=True)[0].numpy()
    assert (expected <= found).all() and (found <= 1.07 * expected).all()
    np.testing.assert_allclose(expected[:, [0, 1, 3]], [[100, 50, 0], [64, 30, 0]], atol=1e-3)


def test_each_image_may_have_its_own_curve(backend):
    x, curves = torch.rand(3, 2, 9, 14), torch.rand(3, 2, 4).sort().values
    together = fused.read_in(x, curve=curves, backend=backend).levels
    for image, curve, levels in zip(x, curves, together, strict=True):
        read = fused.read_in(image[None], curve=curve, backend=backend)
        expected = np.interp(read.means[0].mean(0), *curve) ** 0.5
        np.testing.assert_allclose(levels[0], expected, rtol=1e-4)
        assert torch.equal(read.levels[0], levels)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter
def test_the_passes_may_run_before_the_findings_are_known(backend):
    """Holes spoil their own image, and leave what was read fit for a second run."""
    x, passes = torch.rand(2, 1, 12, 40), list(separable_model(1, 0, "random").passes())
    x[0, 0, 0, 0:40:8] = torch.tensor([math.nan, math.inf, -math.inf, 3e38, -3e38])
    sigma, curve = torch.full((1, 1, 1, 1), 0.2), torch.tensor([[0.0, 1], [1, 2]])
    read = fused.read_in(x, curve=curve, backend=backend, survey=True)
    before = [part.clone() for part in read]
    result = run_fused(read, sigma, passes, backend)
    torch.testing.assert_close(list(read), before, rtol=0, atol=0, equal_nan=True)
    alone = run_fused(fused.read_in(x[1:], curve=curve), sigma, passes, "torch")
    torch.testing.assert_close(result[1:], alone, rtol=0, atol=2e-3)
    whole = rounded(result, backend=backend, standalone=True)
    assert (whole[1] - result[1]).abs().max() < 1


@pytest.mark.parametrize("axis", range(4))
def test_a_sum_along_any_leading_axis_is_kept(axis):
    result = frames(40, 64)
    error = rounded(result, (3, 0, 70, 1, 0, 0), batch_axis=axis) - result
    assert rms(error.sum(0)) < 0.45 * random_dither_error(result).sum(0).mean().sqrt()


@pytest.mark.parametrize("level", [0.1, 0.5, 1000.5])
def test_standalone_images_add_up_like_a_random_dither_and_keep_their_totals(level):
    result = frames(40, 256, level % 1) + level // 1
    error = torch.cat([rounded(one[None], standalone=True) for one in result]) - result
    variance = random_dither_error(result)
    assert rms(error.sum(0)) < 1.1 * variance.sum(0).mean().sqrt()
    assert rms(error.sum((2, 3))) < 0.3 * variance.sum((2, 3)).mean().sqrt()


@pytest.mark.parametrize("standalone", [False, True])
def test_any_tiling_gives_the_same_integers(backend, standalone):
    result = 5 * torch.rand(2, 3, 2, 21, 35)
    options = {"backend": backend, "standalone": standalone}
    whole = torch.stack([rounded(part, (i, 0, 0, 0), **options) for i, part in enumerate(result)])
    tile = rounded(result[:, 2, :, 16:, 16:], (0, 2, 16, 16), batch_axis=0, **options)
    assert torch.equal(tile, whole[:, 2, :, 16:, 16:])


def test_grey_stays_grey(backend):
    out = rounded(frames(1, 32).expand(1, 3, -1, -1), backend=backend, standalone=True)
    assert (out == out[:, :1]).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_narrower_range_holds(backend, dtype):
    result = torch.tensor([[[[-5, 0.01, 0.99, 500, 1023.01, 1e9]]]], dtype=dtype)
    out = rounded(result, backend=backend, dtype=torch.uint16, limits=(1, 1023))
    assert out.flatten().tolist() == [1, 1, 1, 500, 1023, 1023]


def test_float64_results_keep_their_digits_and_stop_at_the_ends_of_the_type():
    result = torch.tensor([[[[2**40 + 1, 1e19, -1e19]]]], dtype=torch.float64)
    assert rounded(result, dtype=torch.int64).flatten().tolist() == [
        2**40 + 1,
        2**63 - 1024,
        -(2**63),
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: rounded(x, dtype=torch.uint8, limits=(0, 256)), "upper limit"),
        (lambda x: rounded(x, limits=(5, 4)), "upper limit"),
        (lambda x: fused.read_in(x, curve=torch.rand(2, 2, 4)), "curve must be"),
        (lambda x: fused.read_in(x, 2, survey=True), "a survey goes with"),
        (lambda x: fused.read_in(x, 4, Coarse(x[..., :2, :2], 4), survey=True), "a survey goes"),
    ],
)
def test_bad_operands_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.rand(3, 1, 8, 8))
