"""Traced modules and ONNX graphs give what the modules give, on inputs unlike their example."""

import io
import math
import subprocess
import sys

import pytest
import torch
from torch import nn

import patchpca
from patchpca import AdaptivePatchPCA, PatchPCA, ops
from patchpca.geometry import BORDERS
from patchpca.rules import RULES

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
    "ignore:.*(Constant folding|The axis name)",
    # The tracer warns of each value and size that it takes for a constant.
    "error::torch.jit.TracerWarning",
)

EXAMPLE = (1, 24, 28)
# Batch, height and width: on and off the patch grids, and down to the smallest that each allows.
HOLDING_A_PATCH = [EXAMPLE, (2, 37, 19), (3, 7, 5), (1, 5, 70)]
SIZES = [*HOLDING_A_PATCH, (2, 1, 3)]
SIGMA_SHAPES = {
    "0-d": lambda n, h, w: (),
    "each": lambda n, h, w: (n,),
    "map": lambda n, h, w: (n, 1, h, w),
}


def inputs(channels, sigma, size=EXAMPLE):
    return torch.rand(size[0], channels, *size[1:]), 0.3 * torch.rand(SIGMA_SHAPES[sigma](*size))


def prior(source="rgb", patch_size=5, **settings):
    return PatchPCA.load(source, patch_size, (0, 1), **settings)


def in_onnxruntime(serialized):
    session = pytest.importorskip("onnxruntime").InferenceSession(serialized)

    def run(*args):
        feed = {one.name: arg.numpy() for one, arg in zip(session.get_inputs(), args, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return run


def free_axes(tensor):
    return {axis: name for axis, name in ((0, "n"), (2, "h"), (3, "w")) if axis < tensor.ndim}


def onnx_by_dynamo(model, example, dynamic=True):
    pytest.importorskip("onnxscript")
    shapes = [free_axes(arg) or None for arg in example] if dynamic else None
    program = torch.onnx.export(model.eval(), example, dynamic_shapes=shapes, verbose=False)
    return in_onnxruntime(program.model_proto.SerializeToString())


def onnx_by_torchscript(model, example, dynamic=True):
    pytest.importorskip("onnx")
    file, names = io.BytesIO(), ["x", "sigma"][: len(example)]
    axes = dict(zip(names, map(free_axes, example), strict=True)) if dynamic else None
    torch.onnx.export(model, example, file, dynamo=False, input_names=names, dynamic_axes=axes)
    return in_onnxruntime(file.getvalue())


def traced(model, example):
    return torch.jit.trace(model, example, check_trace=False)


quick_exporters = pytest.mark.parametrize("export", [traced, onnx_by_torchscript])


def assert_follows(export, model, sigma, sizes=SIZES):
    graph = export(model, inputs(model.channels, sigma))
    for size in sizes:
        x, level = inputs(model.channels, sigma, size)
        torch.testing.assert_close(graph(x, level), model(x, level))
    x, level = inputs(model.channels, sigma)
    for extreme in (0, -0.1, math.inf):
        level.view(-1)[::97] = extreme
        torch.testing.assert_close(graph(x, level), model(x, level))


class Calling(nn.Module):
    """Someone's own model, with a denoiser inside."""

    def __init__(self, denoiser, call):
        super().__init__()
        self.denoiser, self.call, self.channels = denoiser, call, denoiser.channels
        self.first = nn.Conv2d(self.channels, self.channels, 1).requires_grad_(False)

    def forward(self, x, sigma=None):
        return self.call(self.denoiser, self.first(x), sigma) - x


@quick_exporters
@pytest.mark.parametrize("sigma", SIGMA_SHAPES)
@pytest.mark.parametrize("border", BORDERS)
@pytest.mark.parametrize(("source", "stride"), [("rgb", 1), ("rgb", 3), ("gray", 5)])
def test_priors(export, source, stride, border, sigma):
    sizes = HOLDING_A_PATCH if border == "valid" else SIZES
    assert_follows(export, prior(source, stride=stride, border=border), sigma, sizes)


@quick_exporters
@pytest.mark.parametrize("patch_size", [1, 2, 15])
def test_patch_sizes(export, patch_size):
    model = prior("gray", patch_size, border="valid")
    assert_follows(export, model, "each", [(2, 15, 40), (1, patch_size, patch_size)])


@pytest.mark.parametrize(
    ("export", "source", "quality", "sigma"),
    [
        (traced, "rgb", "fast", "0-d"),
        (traced, "rgb", "balanced", "map"),
        (traced, "rgb", "best", "each"),
        (traced, "gray", "fast", "map"),
        (traced, "gray", "best", "0-d"),
        (onnx_by_torchscript, "rgb", "fast", "each"),
        (onnx_by_torchscript, "gray", "balanced", "map"),
        (onnx_by_dynamo, "rgb", "fast", "each"),
    ],
)
def test_adaptive_models(export, source, quality, sigma):
    assert_follows(export, AdaptivePatchPCA.load(source, quality), sigma)


@pytest.mark.parametrize(("stride", "sigma"), [(1, "each"), (2, "map")])
def test_priors_by_dynamo(stride, sigma):
    assert_follows(onnx_by_dynamo, prior(patch_size=3, stride=stride), sigma)


@pytest.mark.parametrize("export", [onnx_by_dynamo, onnx_by_torchscript])
def test_a_plain_export_holds_a_number_and_refuses_other_sizes(export):
    model = Calling(prior(border="valid", stride=3), lambda denoiser, x, _: denoiser(x, 0.2))
    graph = export(model, (torch.zeros(1, 3, 24, 28),), dynamic=False)
    x = torch.rand(1, 3, 24, 28)
    torch.testing.assert_close(graph(x), model(x))
    with pytest.raises(Exception, match="invalid dimensions"):
        graph(x[..., 1:])


@quick_exporters
@pytest.mark.parametrize("components", [0, 3, slice(2, 9)])
@pytest.mark.parametrize("stride", [1, 2])
def test_projections(export, stride, components):
    model = Calling(prior(stride=stride), lambda denoiser, x, _: denoiser.project(x, components))
    x = torch.rand(2, 3, 9, 13)
    torch.testing.assert_close(export(model, (torch.zeros(1, 3, 24, 28),))(x), model(x))


@quick_exporters
@pytest.mark.parametrize("stride", [1, 3])
def test_a_valid_graph_refuses_an_image_below_its_patch(export, stride):
    graph = export(prior(stride=stride, border="valid"), inputs(3, "0-d"))
    for height in range(1, 5):
        with pytest.raises(Exception, match=r"Conv|Gather|Kernel size|index|upper bound"):
            graph(*inputs(3, "0-d", (1, height, 20)))


@pytest.mark.parametrize("model", [prior, lambda: AdaptivePatchPCA.load("rgb", "fast")])
@pytest.mark.parametrize(("example", "given"), [("0-d", "each"), ("0-d", "map"), ("each", "map")])
def test_a_trace_refuses_another_kind_of_sigma(model, example, given):
    graph = traced(model(), inputs(3, example))
    with pytest.raises(RuntimeError, match="is invalid for input"):
        graph(*inputs(3, given, (2, 8, 8)))


@quick_exporters
@pytest.mark.parametrize("name", RULES)
def test_the_shrink_operator(export, name):
    rule = RULES[name].random(3, 6, torch.Generator().manual_seed(0))
    model = Calling(
        prior(), lambda _, x, sigma: ops.shrink(x, sigma, rule, 4, "circular", offset=(1, 3))
    )
    assert_follows(export, model, "map", HOLDING_A_PATCH)


def test_a_rule_with_weights_for_each_image():
    rule = ops.SeparableRule.random(3, 8, torch.Generator().manual_seed(0))
    own = {
        name: torch.cat([getattr(rule, name), 0.5 * getattr(rule, name)]) for name in rule.per_image
    }

    def shrink(x):
        return ops.shrink(x, torch.full((1, 1, 1, 1), 0.2), type(rule)(**vars(rule) | own), 4)

    x = torch.rand(2, 3, 9, 13)
    torch.testing.assert_close(traced(shrink, torch.zeros(2, 3, 16, 16))(x), shrink(x))


@pytest.mark.parametrize("border", ["reflect", "circular", "zero"])
def test_the_stencil_operator(border):
    def stencil(x, taps, bias):
        return ops.stencil(x, taps, bias, border)

    def operands(n, filters, *size):
        return torch.rand(n, 2, *size), torch.randn(filters, 2, 2, 5, 5), torch.randn(filters, 2)

    graph = traced(stencil, operands(1, 1, 8, 8))
    for args in (operands(3, 1, 2, 9), operands(3, 3, 11, 1)):
        torch.testing.assert_close(graph(*args), stencil(*args))


def test_a_trace_sees_the_present_state_and_leaves_the_module_as_it_was():
    model, (x, _) = prior(), inputs(3, "0-d")
    wanted = model(x, 0.1), model(x, 0.2)
    model.eigenvalues *= 4
    torch.testing.assert_close(traced(lambda y: model(y, 0.2), torch.zeros_like(x))(x), wanted[0])
    torch.testing.assert_close(model(x, 0.4), wanted[1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_a_trace_keeps_the_dtype_under_autocast(dtype):
    model, (x, sigma) = AdaptivePatchPCA.load("gray", "fast"), inputs(1, "0-d")
    with torch.autocast("cpu"):
        graph = traced(model, (torch.zeros_like(x, dtype=dtype), sigma))
    torch.testing.assert_close(graph(x.to(dtype), sigma), model(x.to(dtype), sigma))


def test_a_saved_trace_runs_without_patchpca(tmp_path):
    model = Calling(prior(), lambda denoiser, x, sigma: denoiser(x, sigma))
    torch.jit.trace(model, inputs(3, "each")).save(tmp_path / "graph.pt")
    args = inputs(3, "each", (2, 9, 30))
    torch.save((args, model(*args)), tmp_path / "case.pt")
    program = (
        "import torch; args, wanted = torch.load('case.pt');"
        "torch.testing.assert_close(torch.jit.load('graph.pt')(*args), wanted)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_torch_export_keeps_the_kernels():
    for model, operator in ((prior(), "stencil"), (AdaptivePatchPCA.load("gray"), "shrink")):
        program = torch.export.export(model, inputs(model.channels, "0-d"))
        assert f"torch.ops.patchpca.{operator}" in str(program)


def test_denoise_is_not_exported():
    model = Calling(prior(), lambda _, x, sigma: patchpca.denoise(x, 0.1))
    with pytest.raises(torch.onnx.OnnxExporterError, match="cannot be traced or exported"):
        onnx_by_dynamo(model, inputs(3, "0-d"), dynamic=False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, x: model(x, 0.1, autocovariance=x[:, None]), "takes white noise"),
        (lambda model, x: patchpca.denoise(x), "cannot be traced"),
        (lambda model, x: patchpca.denoise(x[0], 0.1, z_axis=0), "cannot be traced"),
        (lambda model, x: x * patchpca.estimate_noise(x).sigma, "cannot be traced"),
        (lambda model, x: model(x, None), "real number or tensor"),
        (lambda model, x: model(x, x), r"sigma must be a number, 0-d, \(1,\)"),
        (lambda model, x: model(x[:, :2], 0.1), "3 channels and x has 2"),
    ],
)
def test_what_cannot_be_traced_says_why(call, message):
    model = AdaptivePatchPCA.load("rgb", "fast")
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=message):
        traced(lambda x: call(model, x), inputs(3, "0-d")[0])
