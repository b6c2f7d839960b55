"""How "auto" chooses on a GPU. The CPU stands in for one, and faults are planted in its kernels."""

import warnings
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import emulation
import pytest
import torch

from patchpca import ops
from patchpca.ops import dispatch
from patchpca.ops.backends import cuda, gpu, torch_eager, triton_launch
from patchpca.rules import RULES

JOBS = ["stencil", *RULES]
CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("error:patchpca")


@pytest.fixture(autouse=True)
def backends(monkeypatch):
    """Two sound backends, which count their calls."""

    def sound():
        def counted(run):
            return lambda *operands: backend.calls.append(run) or run(*operands)

        backend = SimpleNamespace(**vars(torch_eager), calls=[])
        backend.stencil, backend.shrink = counted(backend.stencil), counted(backend.shrink)
        return backend

    monkeypatch.setattr(dispatch, "_fastest", dispatch._on_gpu)
    monkeypatch.setitem(dispatch._GPU_BACKENDS, "cpu", dispatch._GPU_BACKENDS["cuda"])
    for name in ("_passed", "_failed", "_warned"):
        monkeypatch.setattr(dispatch, name, type(getattr(dispatch, name))())
    for name in ("cuda", "triton"):
        monkeypatch.setitem(dispatch.BACKENDS, name, sound())
    return SimpleNamespace(**dispatch.BACKENDS)


def call_of(job, dtype=torch.float32):
    x = torch.rand(1, 1, 10, 11, dtype=dtype)
    if job == "stencil":
        taps = torch.rand(1, 1, 1, 3, 3, dtype=dtype)
        return lambda backend="auto": ops.stencil(x, taps, x[0, :, 0, :1], backend=backend)
    rule = RULES[job](*(part.to(dtype) for part in RULES[job].random(1, 4, torch.Generator())))
    return lambda backend="auto": ops.shrink(x, x[..., :1, :1], rule, 4, backend=backend)


def the_one_warning(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            torch.testing.assert_close(call(), call("torch"))
    (message,) = (str(one.message) for one in caught if "patchpca" in str(one.message))
    return message


def plant(backend, fault):
    for name in ("stencil", "shrink"):
        setattr(backend, name, lambda *args, run=getattr(backend, name): fault(run, *args))  # noqa: B008


def one_wrong_pixel(run, out, *operands):
    run(out, *operands)
    out[-1, -1, -1, -1] += 0.02


def writes_nothing(run, out, *operands):
    pass


def does_not_launch(run, out, *operands):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize("job", JOBS)
def test_cuda_comes_first_and_is_checked_once_with_no_trace(backends, job):
    call = call_of(job)
    random_state = torch.get_rng_state()
    call(), call()
    assert (len(backends.cuda.calls), len(backends.triton.calls)) == (3, 0)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (one_wrong_pixel, "wrong answer, off by 0.02"),
        (writes_nothing, "wrong answer, off by nan"),
        (does_not_launch, "no kernel image"),
    ],
)
@pytest.mark.parametrize("job", JOBS)
def test_a_faulty_kernel_gives_one_warning_and_the_next_serves(backends, job, fault, reason):
    plant(backends.cuda, fault)
    message = the_one_warning(call_of(job))
    assert "uses its 'triton' backend" in message and reason in message
    assert len(backends.triton.calls) == 4


def test_a_fault_in_one_kernel_leaves_the_others_in_use(backends):
    backends.cuda.stencil = lambda *operands: None
    the_one_warning(call_of("stencil"))
    assert dispatch.for_shrink("auto", torch.ones(1, 1, 9, 9), rule_of("fixed"), 2) is backends.cuda


def rule_of(name):
    return RULES[name].random(1, 4, torch.Generator())


def test_a_cuda_module_that_does_not_load_is_reported(backends, monkeypatch):
    def broken():
        raise ImportError("undefined symbol")

    monkeypatch.setattr(cuda, "module", broken)
    backends.cuda.unavailable = cuda._missing_module.__wrapped__
    assert "does not load: undefined symbol" in the_one_warning(call_of("stencil"))
    assert backends.triton.calls


def test_a_missing_cuda_module_is_no_fault_while_triton_serves(backends):
    backends.cuda.unavailable = lambda: "patchpca was installed without nvcc on the PATH"
    call_of("stencil")()
    assert backends.triton.calls


@pytest.mark.skipif(not triton_launch.interpreted(), reason="needs Triton's interpreter")
@pytest.mark.parametrize("job", ["stencil", *triton_launch.RULES])
def test_a_failed_triton_compile_falls_back_to_torch(backends, monkeypatch, job):
    errors = pytest.importorskip("triton.runtime.errors")

    def run(*arguments, **keywords):
        raise errors.PTXASError("ptxas fatal")

    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", run)
    monkeypatch.setitem(dispatch.BACKENDS, "triton", triton_launch)
    backends.cuda.unavailable = lambda: "it was not built"
    message = the_one_warning(call_of(job))
    assert all(part in message for part in ("its 'torch' backend", "not built", "ptxas fatal"))


def test_any_other_fall_back_to_torch_warns_once_with_the_reason(backends):
    backends.cuda.refuses_stencil = backends.triton.refuses_stencil = gpu.refuses_stencil
    assert "x is torch.float64" in the_one_warning(call_of("stencil", torch.float64))
    del dispatch._GPU_BACKENDS["cpu"]
    assert "no kernels for this kind of device" in the_one_warning(call_of("fixed"))


def test_the_check_waits_until_a_graph_is_captured(backends, monkeypatch):
    call = call_of("stencil")
    with monkeypatch.context() as patch:
        patch.setattr(gpu, "capturing", lambda x: True)
        call()
    assert len(backends.cuda.calls) == 1
    plant(backends.cuda, one_wrong_pixel)
    assert "wrong answer" in the_one_warning(call)


def lose_the_context(monkeypatch):
    """Every wait then fails, as on a GPU after an illegal access."""

    def wait(tensor):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    for name in ("cpu", "item"):
        monkeypatch.setattr(torch.Tensor, name, wait)


def test_a_kernel_that_ruins_the_context_ends_the_call_with_advice(backends, monkeypatch):
    backends.cuda.stencil = lambda *operands: lose_the_context(monkeypatch)
    advice = "'cuda' backend's stencil crashed .* cannot fall back: restart"
    with pytest.raises(RuntimeError, match=advice) as caught:
        call_of("stencil")()
    assert "illegal memory access" in str(caught.value.__cause__) and not backends.triton.calls


def test_a_context_that_the_caller_ruined_is_not_blamed_on_a_kernel(backends, monkeypatch):
    lose_the_context(monkeypatch)
    with pytest.raises(RuntimeError, match=r"^CUDA error"):
        call_of("stencil")()
    assert not backends.cuda.calls


def test_running_out_of_memory_bars_no_backend(backends):
    def full(*operands):
        raise torch.OutOfMemoryError

    call, sound, backends.cuda.stencil = call_of("stencil"), backends.cuda.stencil, full
    with pytest.raises(torch.OutOfMemoryError):
        call()
    backends.cuda.stencil = sound
    call()
    assert not backends.triton.calls


@pytest.mark.parametrize("job", ["stencil", "separable"])
def test_the_check_runs_under_a_compiled_graph(backends, job):
    plant(backends.cuda, one_wrong_pixel)
    compiled = torch.compile(call_of(job), fullgraph=True, backend="aot_eager")
    assert "wrong answer" in the_one_warning(compiled)


def real_cases(backend):
    yield "stencil", (3, torch.float32, 5)
    yield from ((operator, (3, torch.uint8)) for operator in ("survey", "read_in", "write_out"))
    yield "shrink", (5, torch.float32, 8, 4, RULES["separable"])
    yield from (
        ("shrink", (3, torch.float32, rule_of(name).patch_size(1), 4, RULES[name]))
        for name in backend.RULES
    )


def passes_with_room(backend, operator, sizes):
    """Within a quarter of what a GPU is allowed."""
    step = dispatch.STEPS[operator]
    with mock.patch.dict(dispatch.STEPS):
        strict = replace(step, check=step.check._replace(on_gpu=step.check.on_gpu / 4))
    return strict.failure(backend, CPU, *sizes) is None


@emulation.needs_compiler
@pytest.mark.xdist_group("emulator")
@pytest.mark.parametrize(("operator", "sizes"), list(real_cases(cuda)))
def test_the_emulated_cuda_kernels_pass(monkeypatch, operator, sizes):
    monkeypatch.setitem(dispatch.BACKENDS, "cuda", cuda)
    with emulation.emulated(emulation.shared_library()):
        assert passes_with_room("cuda", operator, sizes)


@pytest.mark.skipif(not triton_launch.interpreted(), reason="needs Triton's interpreter")
@pytest.mark.parametrize(("operator", "sizes"), list(real_cases(triton_launch)))
def test_the_interpreted_triton_kernels_pass(monkeypatch, operator, sizes):
    pytest.importorskip("triton")
    monkeypatch.setitem(dispatch.BACKENDS, "triton", triton_launch)
    assert passes_with_room("triton", operator, sizes)
