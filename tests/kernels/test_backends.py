"""Every backend against the float64 reference, on the cases that `patchpca validate` runs."""

import os

import pytest
import torch

import patchpca
from patchpca.ops.backends import triton_launch
from patchpca.validation.cases import OPERATORS, Case, cases
from patchpca.validation.measure import backend_kernel, measure
from patchpca.validation.steps import STEP_ROWS
from patchpca.validation.subjects import ALL_DTYPES, backend_subjects

SUBJECTS = backend_subjects()


def check(subject, case, dtype=torch.float32):
    if subject.unavailable:
        pytest.skip(f"{subject.name}: {subject.unavailable}")
    results = subject.measure(case, dtype, not subject.interpreted)
    assert not [result for result in results if result.share > 1]
    assert not case.gradients or "gradient in sigma" in {result.what for result in results}


def pairs(chosen, subjects=SUBJECTS):
    return [
        pytest.param(
            subject,
            case,
            id=f"{subject.name} on {subject.device}: {case}",
            marks=[pytest.mark.gpu] if subject.device == "cuda" else [],
        )
        for case in chosen
        for subject in subjects
        if not (case.slow and subject.interpreted)
    ]


@pytest.mark.parametrize(("subject", "case"), pairs([c for op in OPERATORS for c in cases(op)]))
def test_float32(subject, case):
    check(subject, case)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("subject", "case"), pairs([cases(op)[0] for op in OPERATORS]))
def test_half_precision(subject, case, dtype):
    check(subject, case, dtype)


@pytest.mark.parametrize(
    ("subject", "case", "dtype"),
    [
        pytest.param(*pair.values, dtype, id=f"{pair.id}, {dtype}", marks=pair.marks)
        for subject in SUBJECTS
        for row in STEP_ROWS
        for dtype in ALL_DTYPES
        for pair in pairs(subject.cases(row, dtype), [subject])
        if not subject.is_too_slow(pair.values[1], dtype)
    ],
)
def test_the_steps_around_the_operators(subject, case, dtype):
    if subject.unavailable:
        pytest.skip(f"{subject.name}: {subject.unavailable}")
    if subject.name.startswith("simd") and dtype in (torch.float16, torch.bfloat16):
        pytest.skip("torch converts half precision on the CPU")
    assert not [result for result in subject.measure(case, dtype, False) if result.share > 1]


@pytest.mark.parametrize("case", [c for op in OPERATORS for c in cases(op) if not c.slow], ids=str)
def test_float64(case):
    assert all(result.share <= 1 for result in measure(backend_kernel("auto"), case, torch.float64))


@pytest.mark.parametrize("case", [c for op in OPERATORS for c in cases(op, 60)[-52:]], ids=str)
def test_more_random_shapes(case):
    assert all(result.share <= 1 for result in measure(backend_kernel("auto"), case))


@pytest.mark.skipif(not triton_launch.interpreted(), reason="a GPU runs these plans itself")
@pytest.mark.parametrize("operator", OPERATORS)
def test_triton_plans_for_large_images_write_only_their_result(monkeypatch, operator):
    guards = []

    def guarded(run):
        def launch(out, *operands):
            memory = torch.full((out.numel() + 2 * 4096,), torch.nan)
            run(memory[4096:-4096].view_as(out), *operands)
            out.copy_(memory[4096:-4096].view_as(out))
            guards.extend((memory[:4096], memory[-4096:]))

        return launch

    for name in ("stencil", "shrink"):
        monkeypatch.setattr(triton_launch, name, guarded(getattr(triton_launch, name)))
    case = {
        "stencil": Case(operator, (1, 1, 367, 359), 2),
        "shrink": Case(operator, (1, 1, 23, 67), 13, 5),
        "shrink separable": Case(operator, (1, 3, 21, 131), 8, 4),
    }[operator]
    check(next(subject for subject in SUBJECTS if subject.name == "triton"), case)
    assert guards and all(guard.isnan().all() for guard in guards)


@pytest.mark.skipif(
    not os.environ.get("PATCHPCA_EXPECT"), reason="PATCHPCA_EXPECT names no backend"
)
def test_the_expected_native_backends_loaded():
    for name in os.environ["PATCHPCA_EXPECT"].split():
        reason = patchpca.available_backends()[name]
        # Without a GPU, this reason comes only after the CUDA module has been imported.
        assert reason is None or (name == "cuda" and reason == "torch finds no NVIDIA GPU")
