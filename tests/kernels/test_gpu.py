"""What only a real card can show."""

import shutil
import subprocess
import sys

import pytest
import skimage.data
import torch

import patchpca
from patchpca import AdaptivePatchPCA, PatchPCA
from patchpca.ops import dispatch

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["cuda", "triton"])
def backend(request):
    if reason := patchpca.available_backends()[request.param]:
        pytest.skip(reason)
    return request.param


@pytest.fixture(params=["stencil", "shrink", "adaptive"])
def model(request, backend):
    if request.param == "adaptive":
        return AdaptivePatchPCA.load("gray", backend=backend).cuda()
    stride = 1 if request.param == "stencil" else 4
    return PatchPCA.load("gray", 4, stride=stride, backend=backend).cuda()


def test_runs_on_the_current_stream(model):
    x = torch.rand(2, 1, 96, 96, device="cuda")
    expected, late = model(x, 0.1), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on another stream would read zeros
        out = model(late.copy_(x), 0.1)
    torch.cuda.synchronize()
    assert torch.equal(out, expected)


@pytest.mark.parametrize("as_tensor", [False, True])
def test_replays_in_a_graph(model, as_tensor):
    x, other = torch.rand(2, 2, 1, 96, 96, device="cuda")
    sigma = torch.tensor([0.1, 0.2], device="cuda") if as_tensor else 0.1
    model(x, sigma)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = model(x, sigma)
    x.copy_(other)
    sigma *= 2 if as_tensor else 1
    model(x, 0.3)  # replaces whatever the model kept from the calls before
    graph.replay()
    assert torch.equal(out, model(other, sigma))


def test_never_waits_for_the_card(model):
    x = torch.rand(2, 1, 64, 64, device="cuda", requires_grad=True)
    sigma = torch.tensor([0.1, 0.2], device="cuda", requires_grad=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        (model(x, sigma) + model(x, 0.17)).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all() and sigma.grad.abs().min() > 0


def test_offsets_past_32_bits(model):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 45e9:
        pytest.skip("needs 45 GB on the card")
    if isinstance(model, AdaptivePatchPCA):  # only the pass at full size: torch resizes the others
        model = AdaptivePatchPCA(list(model.passes())[-1:], model.backend)
    x = torch.rand(1, 1, 48000, 46080, device="cuda")
    assert x.numel() > 2**31
    corner = model(x, 0.1)[..., -48:, -48:].clone()
    expected = model(x[..., -240:, -240:], 0.1)[..., -48:, -48:]
    torch.testing.assert_close(
        corner, expected, rtol=0, atol=2e-3 if isinstance(model, AdaptivePatchPCA) else 1e-6
    )


def test_compiles_to_one_graph(model):
    x, sigma = torch.rand(2, 1, 48, 48, device="cuda"), torch.tensor([0.1, 0.2], device="cuda")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    # A gradient makes the plain call take the same separate steps. Fused ones round otherwise.
    torch.testing.assert_close(compiled(x, sigma), model(x.clone().requires_grad_(), sigma))


def test_ignores_the_tf32_setting(backend):
    prior, x = (
        PatchPCA.load("rgb", 7, backend=backend).cuda(),
        torch.rand(2, 3, 64, 64, device="cuda"),
    )
    sigma = torch.tensor([0.1, 0.2], device="cuda")
    expected = prior(x, sigma)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cuda"):
            assert torch.equal(prior(x, sigma), expected)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(("amplitude", "sigma"), [(1, 25 / 255), (1, 2 / 255), (30000, 3)])
@pytest.mark.parametrize("quality", ["balanced", "best"])
def test_reduced_precision_costs_under_a_hundredth_of_a_decibel(backend, quality, amplitude, sigma):
    clean = torch.from_numpy(skimage.data.astronaut()).permute(2, 0, 1)[None].cuda() * (
        amplitude / 255
    )
    noisy = clean + sigma * torch.randn_like(clean)
    ours = AdaptivePatchPCA.load("rgb", quality, backend).cuda()(noisy, sigma)
    exact = AdaptivePatchPCA.load("rgb", quality, "torch").cuda()(noisy.double(), sigma)
    assert 10 * ((ours - clean).square().mean() / (exact - clean).square().mean()).log10() < 0.01


def test_a_cuda_error_becomes_an_exception():
    from patchpca.ops.backends import cuda, native

    if reason := cuda.unavailable():
        pytest.skip(reason)
    x, index = (
        torch.zeros(1, 1, 1, 1, device="cuda"),
        torch.zeros(1, dtype=torch.int32, device="cuda"),
    )
    with pytest.raises(RuntimeError, match="CUDA error: invalid device"):
        cuda.module().stencil(native.stencil_args(x, x, index, index, x[None], x[0, 0]), 999, 0)
    assert PatchPCA.load("gray", 3, backend="cuda").cuda()(x, 0.1).isfinite().all()


def test_the_probe_leaves_a_graph_capture_whole():
    script = """
import torch
from patchpca.ops.backends import cuda
x, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    x += 1
    reason = cuda.unavailable()
graph.replay()
print(x.item(), reason)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.strip() == f"1.0 {patchpca.available_backends()['cuda']}"


_SANITIZED = """
import torch
from patchpca.validation.cases import OPERATORS, cases
for case in (case for operator in OPERATORS for case in cases(operator, 0) if not case.slow):
    model = case.model().cuda()
    for model.backend in {backends}:
        model(*case.inputs(torch.float32, "cuda"))
torch.cuda.synchronize()
"""


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize(
    ("tool", "backends"), [("memcheck", ["cuda", "triton"]), ("racecheck", ["cuda"])]
)
def test_compute_sanitizer_finds_nothing(monkeypatch, tool, backends):
    monkeypatch.setenv(
        "PYTORCH_NO_CUDA_MEMORY_CACHING", "1"
    )  # so that each tensor has its own bounds
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    command += ["--kernel-name", "regex=stencil_kernel|shrink_|read_in_", sys.executable, "-c"]
    run = subprocess.run(
        [*command, _SANITIZED.format(backends=backends)],
        capture_output=True,
        text=True,
        timeout=120,
    )
    if "Device not supported" in run.stdout:
        pytest.skip("compute-sanitizer does not support this machine")
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-3000:]
    assert "SUMMARY: 0" in run.stdout


@pytest.mark.filterwarnings("error:patchpca")
def test_the_first_use_passes_its_check_even_where_waiting_is_forbidden(model, monkeypatch):
    monkeypatch.setattr(dispatch, "_GPU_BACKENDS", {"cuda": (model.backend,)})
    monkeypatch.setattr(dispatch, "_passed", set())
    x = torch.rand(2, 1, 64, 64, device="cuda")
    expected, model.backend = model(x, 0.1), "auto"
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = model(x, 0.1)
    graph.replay()
    assert not dispatch._passed
    torch.cuda.set_sync_debug_mode("error")
    try:
        checked = model(x, 0.1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert dispatch._passed and torch.equal(checked, expected) and torch.equal(captured, expected)
