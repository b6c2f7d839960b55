"""The tuned kernels side by side. Without a GPU, CUDA is emulated and Triton is interpreted."""

from contextlib import nullcontext
from dataclasses import replace

import emulation
import pytest
import torch
from skimage import data

import patchpca
from patchpca import AdaptivePatchPCA, PatchPCA, ops
from patchpca.ops import fused
from patchpca.ops.backends import Coarse, Fusion, Levels, triton_launch
from patchpca.rules import FixedRule, SeparableRule
from patchpca.validation.cases import Case
from patchpca.validation.measure import backend_kernel, measure

pytestmark = [emulation.needs_compiler, pytest.mark.xdist_group("emulator")]

SIGMA = 25 / 255
GREY_LEVEL = 1 / 255


def on_each_backend(run, *tensors):
    """`run(backend, *tensors)` for SIMD, CUDA and Triton, on a GPU if there is one."""
    reasons, has_gpu = patchpca.available_backends(), torch.cuda.is_available()
    for backend in ("simd", "triton", "cuda") if has_gpu else ("simd", "triton"):
        if reasons[backend]:
            pytest.skip(f"{backend}: {reasons[backend]}")
    results = {"simd": run("simd", *tensors)}
    with nullcontext() if has_gpu else emulation.emulated(emulation.shared_library()):
        moved = [tensor.to("cuda" if has_gpu else "cpu") for tensor in tensors]
        return results | {backend: run(backend, *moved).cpu() for backend in ("cuda", "triton")}


def psnr(image, clean):
    return -10 * (image - clean).square().mean().log10().item()


@pytest.mark.parametrize("operator", ["stencil", "shrink", "shrink separable"])
def test_a_real_photo_is_denoised_alike(operator):
    eyes = data.astronaut()[88:120, 160:288]
    clean = torch.from_numpy(eyes).permute(2, 0, 1)[None] / 255
    sigma = torch.tensor([SIGMA])
    if operator == "shrink":
        sigma = SIGMA * torch.linspace(0.5, 1.5, clean.shape[3]).expand_as(clean[:, :1])
    noisy = clean + sigma * torch.randn(clean.shape)
    adaptive = operator == "shrink separable"

    def denoise(backend, x, sigma):
        model = AdaptivePatchPCA.load("rgb") if adaptive else PatchPCA.load("rgb", 7)
        model.backend = backend
        return model.to(x.device)(x, sigma)

    expected = denoise("reference", noisy.double(), sigma.double())
    # Tensor cores run the adaptive rule in 16 bits. All else is as exact as float32.
    for backend, result in on_each_backend(denoise, noisy, sigma).items():
        bound = GREY_LEVEL / 4 if adaptive and backend != "simd" else 4e-6
        assert (result - expected).abs().max() < bound, backend
        assert psnr(result, clean) > psnr(noisy, clean) + 6, backend
        assert psnr(result, clean) == pytest.approx(psnr(expected, clean), abs=0.01), backend


@pytest.mark.parametrize("channels", [2, 3, 16])
def test_the_separable_rule_with_all_of_its_fusion_and_weights_for_each_image(channels):
    rules = [SeparableRule.random(channels, 8, torch.Generator().manual_seed(n)) for n in (0, 1)]
    own = {name: torch.cat([getattr(it, name) for it in rules]) for name in SeparableRule.per_image}
    x, noisy = torch.rand(2, 2, channels, 2, 251 if channels == 3 else 9)
    change, levels = torch.rand(2, channels, 1, x.shape[3] // 2), 0.5 + torch.rand(2, 1, 1, 2)
    sigma, share = torch.tensor([0.1, 0.2]).view(2, 1, 1), torch.tensor(0.3)
    operands = x, sigma, change, levels, noisy, share, *replace(rules[0], **own)

    def shrink(backend, x, sigma, change, levels, noisy, share, *weights):
        fusion = Fusion(Coarse(change, 2), Levels(levels, 2), (noisy, share))
        return fused.shrink(x, sigma, SeparableRule(*weights), (0, 1), fusion, backend)

    expected = shrink("torch", *(tensor.double() for tensor in operands))
    for backend, result in on_each_backend(shrink, *operands).items():
        # As in validation: a tf32 step of the contrast, and a bf16 step of 2σ.
        assert (result - expected).abs().max() < 2**-10 * 2 + 2**-7 * 0.6, backend


@pytest.mark.filterwarnings("ignore:overflow encountered")  # in Triton's interpreter, and meant
@pytest.mark.parametrize("channels", [1, 2])
def test_the_separable_rule_with_noiseless_components_and_every_kind_of_sigma(channels):
    rule = SeparableRule.random(channels, 8, torch.Generator().manual_seed(0))
    rule.profile[:, ::3] = 0
    x, sigma = torch.rand(1, channels, 9, 60), torch.full((1, 1, 9, 60), 0.1)
    sigma[..., :15], sigma[..., 45:] = 0, torch.inf

    def shrink(backend, x, sigma, *weights):
        return ops.shrink(x, sigma, SeparableRule(*weights), 4, backend=backend)

    expected = shrink("torch", *(tensor.double() for tensor in (x, sigma, *rule)))
    for backend, result in on_each_backend(shrink, x, sigma, *rule).items():
        assert (result - expected).abs().max() < 2**-10 + 2**-7, backend


def test_the_separable_rule_keeps_flat_areas_flat_and_a_nan_in_its_patches():
    x, sigma = torch.full((1, 1, 20, 40), 1234.567), torch.full((1, 1, 1, 1), 0.1)
    x[0, 0, 9, 10] = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    weights = SeparableRule.random(1, 8, torch.Generator().manual_seed(0))

    def shrink(backend, x, sigma, *weights):
        return ops.shrink(x, sigma, SeparableRule(*weights), 4, backend=backend)

    expected = x.clone()
    expected[..., 4:16, 4:16] = torch.nan
    for result in on_each_backend(shrink, x, sigma, *weights).values():
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


# The GPU kernels give the mean the slot after the components, so these fill or overflow a block.
@pytest.mark.parametrize("components", [0, 31, 32, 80, 128, 160, 200])
def test_any_number_of_components(components):
    whole = FixedRule.random(6, 6, torch.Generator().manual_seed(components))
    weights = whole.mean, whole.eigenvalues[:components], whole.basis[:, :components]
    operands = torch.rand(1, 6, 4, 9), torch.full((1, 1, 1, 1), 0.1), *weights

    def shrink(backend, x, sigma, *weights):
        return ops.shrink(x, sigma, FixedRule(*weights), stride=5, backend=backend)

    expected = shrink("torch", *(tensor.double() for tensor in operands))
    for backend, result in on_each_backend(shrink, *operands).items():
        assert (result - expected).abs().max() < 4e-6, backend


def test_a_nan_spoils_only_the_patches_that_hold_it():
    x, sigma = torch.rand(1, 2, 12, 20), torch.full((1, 1, 1, 1), 0.1)
    x[0, 1, 6, 9] = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    weights = list(FixedRule.random(2, 3, torch.Generator().manual_seed(0)))

    def shrink(backend, x, sigma, *weights):
        return ops.shrink(x, sigma, FixedRule(*weights), backend=backend).isnan()

    expected = torch.zeros(x.shape, dtype=torch.bool)
    expected[..., 4:9, 7:12] = True
    for backend, spoilt in on_each_backend(shrink, x, sigma, *weights).items():
        assert torch.equal(spoilt, expected), backend


@pytest.mark.skipif(not triton_launch.interpreted(), reason="a GPU runs its own plan")
@pytest.mark.parametrize(
    "case",
    [
        Case("shrink", (3, 3, 2, 5), 7, 4, sigma="map"),  # more tiles than one launch takes
        Case("shrink separable", (1, 3, 6, 520), 8, 0, sigma="map", weights="random"),
    ],
    ids=str,
)
def test_the_triton_plan_for_other_cards_than_sm_90(monkeypatch, case):
    monkeypatch.setattr(triton_launch, "_capability", lambda device: (8, 6))
    results = measure(backend_kernel("triton"), case, tensor_cores=True, repeat=False)
    assert all(result.share <= 1 for result in results)
