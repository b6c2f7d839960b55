"""What a call to `denoise` asks of a card: its launches, its waits, and what it copies back.

They are counted on a pretend card everywhere, and by the profiler where there is a real one.
"""

import json
import math
import tempfile
import weakref
from contextlib import contextmanager
from pathlib import Path

import emulation
import pytest
import torch
from pretend_card import Work, pretend_card
from skimage import data
from torch.profiler import ProfilerActivity, profile

from patchpca import AdaptivePatchPCA, denoise, geometry
from patchpca.models.adaptive import shipped_model
from patchpca.noise import blocks, estimation, position, steps
from patchpca.noise.sampling import as_blocks, mosaic_of
from patchpca.ops import dispatch
from patchpca.ops.backends import triton_launch
from patchpca.retouch import tone
from patchpca.validation.models import separable_model

pytestmark = [pytest.mark.xdist_group("emulator"), pytest.mark.filterwarnings("error:patchpca")]

CACHES = (
    shipped_model,
    geometry._shared_indices,
    blocks.matrices_for,
    tone.shipped_network,
    steps.shipped_estimator,
)


@pytest.fixture(scope="module", params=["pretend", pytest.param("real", marks=pytest.mark.gpu)])
def counted(request):
    """A context that gives the `Work` of what runs in it. Nothing of the card outlives this."""
    if request.param == "real":
        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")
        yield profiled
        return
    if triton_launch.unavailable() or not triton_launch.interpreted():
        pytest.skip("needs Triton's interpreter")
    if emulation.needs_compiler.args[0]:
        pytest.skip("needs g++ on Linux")
    with (
        pytest.MonkeyPatch.context() as patch,
        emulation.emulated(emulation.shared_library()),
        pretend_card() as card,
    ):
        patch.setattr(dispatch, "_passed", set())
        patch.setattr(geometry, "_in_graphs", {})
        yield card.counted
    for function in CACHES:
        function.cache_clear()


@contextmanager
def profiled():
    work = Work()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        with torch.profiler.record_function("counted"):
            yield work
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text("utf-8"))["traceEvents"]
    (call,) = [it for it in events if (it["name"], it.get("cat")) == ("counted", "user_annotation")]
    for event in events:
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
            work.launches.append(event["name"])
            work.bytes_to_host += event["args"]["bytes"] if "DtoH" in event["name"] else 0
        elif "Synchronize" in event["name"] and event.get("cat") == "cuda_runtime":
            work.waits += call["ts"] <= event["ts"] <= call["ts"] + call["dur"]


def photo(channels=3, dtype=torch.uint8, gain=0.6):
    """Interleaved, with noise. With a `gain` above 1 it is clipped, and has a white area."""
    clean = torch.from_numpy(data.astronaut()[100:124, 180:212, :channels]) * gain + 40
    noisy = clean + 10 * torch.randn(clean.shape)
    return noisy.clamp(0, 255).to(dtype).cuda().permute(2, 0, 1)


def work_of(counted, x, *arguments, **options):
    denoise(x, *arguments, **options)  # the first call loads the models and checks the kernels
    with counted() as work:
        result = denoise(x, *arguments, **options)
    print(len(work.launches), "launches:", *work.launches)
    assert result.is_cuda and (result != x).any()
    assert any("shrink_separable" in name for name in work.launches)
    return work


def boxes(x):
    """The survey's findings are two bytes for each 64×64 pixels."""
    return 2 * -(-x.shape[-2] // 64) * -(-x.shape[-1] // 64)


@pytest.mark.parametrize(
    ("channels", "dtype", "quality"),
    [(3, torch.uint8, "balanced"), (3, torch.float32, "balanced"), (1, torch.float16, "fast")],
)
def test_with_sigma_given(counted, channels, dtype, quality):
    x = photo(channels, dtype)
    work = work_of(counted, x, 10, quality=quality)
    assert len(work.launches) <= 12 and work.waits <= 1
    assert work.bytes_to_host == boxes(x)


def test_the_frames_of_a_video_stay_on_the_card(counted):
    pytest.importorskip("cv2")
    scene = torch.arange(24.0).sin().outer(torch.arange(30.0).div(3).cos()).expand(3, -1, -1)
    clip = torch.stack([100 * scene[..., step : step + 24] for step in (0, 2)])
    clip += 5 * torch.randn(clip.shape, generator=torch.Generator().manual_seed(0))
    x, options = clip.cuda(), {"time_axis": 0, "quality": "fast"}
    with counted() as work:
        result = denoise(x, 5, **options)
    assert result.is_cuda and any("grid_sampler_2d" in name for name in work.launches)
    torch.testing.assert_close(result.cpu(), denoise(clip, 5, **options), atol=0.25, rtol=0)


def test_with_two_coarse_passes(counted):
    model = separable_model(3, 0, "random").to(photo().device)
    work = work_of(counted, photo(), 10, model=model)
    assert len(work.launches) <= 12 and work.waits <= 1


@pytest.mark.parametrize(("channels", "clipped"), [(1, False), (3, False), (3, True)])
def test_without_sigma(counted, monkeypatch, channels, clipped):
    monkeypatch.setattr(estimation, "_SURELY_CLIPPED", -math.inf if clipped else math.inf)
    x = photo(channels, gain=1.3 if clipped else 0.6)
    work = work_of(counted, x)
    assert len(work.launches) <= 40 and work.waits <= 1
    assert any("tone_shift" in name for name in work.launches) == clipped
    assert any("give_back" in name for name in work.launches) == clipped
    # Besides the findings come 256 pooled numbers, the levels, and 4C + 4 numbers of each block.
    sampled = len(as_blocks(mosaic_of(x)))
    assert work.bytes_to_host <= boxes(x) + 4 * (256 + channels + sampled * (4 * channels + 4))


def test_estimating_a_batch_takes_the_launches_of_one_image(counted):
    batch, works = torch.stack([photo(1, gain=gain) for gain in (0.3, 0.5, 0.7)]), []
    for x in (batch[:1], batch[:1], batch):  # the first loads the network and checks the kernels
        with counted() as work:
            assert estimation.estimate_planes(x).shape == (len(x),)
        works.append((len(work.launches), work.waits))
    assert works[2] == (works[1][0], 1)


def test_looking_for_a_level_map_takes_no_launch_and_no_wait(counted, monkeypatch):
    x, works, seen = photo(1), [], []
    monkeypatch.setattr(position, "_trends", lambda found, size: seen.extend(found) or ())
    for side in (192, 192, 16):  # an emulated card would take a minute over a plane of 192
        monkeypatch.setattr(position, "SHORTEST_SIDE", side)
        with counted() as work:
            estimation.estimate_planes(x)
        works.append((len(work.launches), work.waits))
    assert works[2] == (works[1][0], 1) and seen and all(part.is_cpu for part in seen)


def test_the_passes_are_launched_before_the_host_waits_for_the_findings(counted):
    work = work_of(counted, photo(), 10)
    if counted is profiled:
        pytest.skip("only the pretend card notes the order")
    assert work.before_wait.count("shrink_separable") == work.launches.count("shrink_separable")
    assert work.launches.index("copy to the host") < work.launches.index("shrink_separable")


def batch(count):
    return torch.stack([photo(1)[:, :16, :16] for _ in range(count)])


def test_a_sigma_for_each_image_takes_the_launches_of_one_sigma(counted):
    x = batch(32)
    one, each = (work_of(counted, x, sigma) for sigma in (10, torch.linspace(5, 20, 32)))
    assert len(each.launches) == len(one.launches) and each.waits == one.waits <= 1


def test_a_batch_without_sigma_waits_once(counted):
    work = work_of(counted, torch.stack([photo(1) for _ in range(3)]))
    assert len(work.launches) <= 40 and work.waits <= 1


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("sigma", [10, None])
def test_under_capture_denoise_names_the_module(counted, sigma):
    x, graph = photo(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), pytest.raises(RuntimeError, match="AdaptivePatchPCA"):
        denoise(x, sigma)


def test_a_graph_of_the_module_holds_only_sigma_and_the_fused_kernels(counted):
    x = photo(dtype=torch.float32)[None].contiguous()
    model, graph = AdaptivePatchPCA.load("rgb").to(x.device), torch.cuda.CUDAGraph()
    expected = model(x, 10)
    with torch.cuda.graph(graph):
        result = model(x, 10)
    with counted() as work:
        graph.replay()
    print(len(work.launches), "launches:", *work.launches)
    assert len(work.launches) == 5 and torch.equal(result, expected)


def test_a_graph_keeps_the_indices_that_it_borrows_and_lends_none_of_its_own(counted):
    x, graph = torch.zeros(1, 1, 5, 7).cuda(), torch.cuda.CUDAGraph()
    borrowed = weakref.ref(geometry.source_indices(x, 2, -1, 6, "reflect"))
    with torch.cuda.graph(graph):
        assert geometry.source_indices(x, 2, -1, 6, "reflect") is borrowed()
        own = geometry.source_indices(x, 3, -1, 8, "reflect")  # unwritten until a replay
        assert geometry.source_indices(x, 3, -1, 8, "reflect") is not own
    assert geometry.source_indices(x, 3, -1, 8, "reflect") is not own
    geometry._shared_indices.cache_clear()
    assert borrowed() is not None


@pytest.mark.filterwarnings("ignore:invalid value")  # the interpreter's, over holes
def test_planes_that_need_a_second_look_get_it_on_the_card(counted):
    x = torch.randn(2, 1, 16, 16).repeat(1, 3, 1, 1)  # grey, stored as RGB
    x[0, :, ::7, ::7], x[1, :, ::7, ::7] = 6e4, math.nan
    found, expected = (
        [it.sigma for it in estimation.estimate_planes(y)] for y in (x.clone().cuda(), x)
    )
    assert found == pytest.approx(expected, rel=0.01) and expected == pytest.approx([1, 1], rel=0.3)


def test_the_count_sees_launches_waits_and_copies(counted):
    x = photo(dtype=torch.float32)
    with counted() as work:
        doubled = 2 * x[None].mT
        doubled.cpu()
        doubled[0, 0, 0, 0].item()
    assert (len(work.launches), work.waits) == (3, 2)
    assert x.nbytes <= work.bytes_to_host <= x.nbytes + 4
