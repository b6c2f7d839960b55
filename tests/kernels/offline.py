"""Compiles Triton launches for cards that are not here, and reads a binary's resource use."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import occupancy
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from patchpca.noise.estimator import Estimator
from patchpca.noise.steps import block_features, network
from patchpca.ops import fused
from patchpca.ops.backends import UNFUSED, triton_launch, triton_runner
from patchpca.retouch import restore_tone
from patchpca.retouch.regions import classify
from patchpca.retouch.totals import constrain_step
from patchpca.rules import SeparableRule
from patchpca.validation.models import random_prior, separable_model

H100_MULTIPROCESSORS = 132
KINDS_OF_CARD = (86, 90, 100, 120)  # sm_80 and sm_89 take the instructions of sm_86
PRIORS = [(3, 7, 1), (3, 15, 1), (4, 5, 1), (1, 7, 1), (3, 8, 2), (1, 13, 3)]  # C, p, stride
PHOTO_SIZES = [
    (640, 480), (481, 321), (500, 375), (800, 600), (1024, 683), (1080, 1350), (1280, 720),
    (1366, 768), (1920, 1080), (2048, 1365), (3840, 2160), (3024, 4032),
]  # fmt: skip
CUOBJDUMP = triton.knobs.nvidia.cuobjdump.path
WITH_NVDISASM = os.environ | {"NVDISASM_PATH": str(Path(CUOBJDUMP).parent)}


def kernel_names():
    sources = (path.read_text("utf-8") for path in Path(__file__).parents[2].glob("kernels/*.py"))
    return {name for text in sources for name in re.findall(r"^def (\w+_kernel)\(", text, re.M)}


def dump(option, path):
    return subprocess.check_output([CUOBJDUMP, option, path], text=True, env=WITH_NVDISASM)


def specialise(launch, capability):
    """What the JIT would give the compiler for these very arguments."""
    target = GPUTarget("cuda", capability, 32)
    backend, kernel = make_backend(target), launch.kernel
    keywords = launch.keywords
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialisation, options = bind(*launch.arguments, **keywords)
    options, signature, constants, attributes = kernel._pack_args(
        backend, keywords, bound, specialisation, options
    )
    return ASTSource(kernel, signature, constants, attributes), target, options.__dict__


def compile_launch(launch, capability, with_sass=False):
    compiled = triton.compile(*specialise(launch, capability))
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        usage, sass = dump("-res-usage", cubin), dump("-sass", cubin) if with_sass else None
    return {
        "name": launch.kernel.__name__,
        "constants": launch.constants,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": compiled.metadata.shared,
        "tensor_memory": compiled.metadata.tmem_size or 0,
        "maxnreg": ".maxnreg" in compiled.asm["ptx"],
        "tensor_cores": "mma" in compiled.asm["ptx"],
        "sass": sass,
        "blocks": launch.programs,
        "threads": 32 * compiled.metadata.num_warps,
        "sizes": {
            name: value
            for name, value in zip(launch.kernel.arg_names, launch.arguments, strict=False)
            if isinstance(value, int)
        },
    }


@contextmanager
def recorded_launches(capability):
    """Gives a list that collects what the "triton" backend would launch on a large card."""
    launches = []
    with (
        patch.object(triton_runner, "start", launches.append),
        patch.multiple(
            triton_launch,
            unavailable=lambda: None,
            _refuses_device=lambda x: None,
            _capability=lambda device: divmod(capability, 10),
            _multiprocessors=lambda device: H100_MULTIPROCESSORS,
        ),
    ):
        yield launches


def usual_launches(capability):
    """What the shipped models, and priors of the usual sizes, would launch."""
    with recorded_launches(capability) as launches:
        for channels, p, stride in PRIORS:
            prior = random_prior(channels, p)
            prior.stride, prior.backend = stride, "triton"
            prior(torch.zeros(1, channels, 250, 250), 0.1)
        for channels in (1, 3):
            run_estimate(torch.zeros(512, channels, 16, 16), 1)
        restore_tone.on("triton")(*torch.zeros(2, 1, 3, 250, 250), torch.zeros(1, 2))
        classify.on("triton")(torch.zeros(1, 3, 250, 250), 1.0)
        constrain_step.on("triton")(*torch.zeros(3, 1, 3, 250, 250), 0.0, 255.0)
        for dtype in (torch.uint8, torch.uint16, torch.bfloat16, torch.float32):
            run_sides(torch.zeros(1, 3, 250, 250, dtype=dtype))
        for channels in (1, 16, 3):
            run_separable(
                "triton", (1, channels, 2160, 3840) if channels == 3 else (1, channels, 9, 9)
            )
        run_headline_shrink("triton")
    return {version(launch): launch for launch in launches}.values()


def version(launch):
    return (
        launch.kernel.__name__,
        *launch.constants.values(),
        *(argument.dtype for argument in launch.arguments if isinstance(argument, torch.Tensor)),
    )


def run_estimate(blocks, planes):
    rows, brightness, _ = block_features.on("triton")(blocks, planes)[1]
    network.on("triton")(rows, Estimator(blocks.shape[1]).of_blocks, brightness.isnan())


def run_sides(pixels):
    fused.survey(pixels, "triton")
    fused.write_out(
        pixels, pixels, fused.read_in(pixels, 4, backend="triton").planar, backend="triton"
    )


def run_separable(backend, shape):
    rule = SeparableRule.random(shape[1], 8, torch.Generator())
    fused.shrink(torch.empty(shape), torch.ones(1, 1, 1), rule, (0, 0), UNFUSED, backend)


def run_headline_shrink(backend):
    """The fixed rule at p = 7 with a σ map, on RGB 3840×2160."""
    prior = random_prior(3, 7)
    prior.backend = backend
    prior(torch.empty(1, 3, 2160, 3840), torch.ones(1, 1, 2160, 3840))


def compile_usual(capability):
    launches = usual_launches(capability)
    return [compile_launch(it, capability, "shrink" in it.kernel.__name__) for it in launches]


def compile_for_each_card():
    """One version of each kernel, and every version of the separable rule's. On the cards that are
    like another, only its RGB version."""
    found = []
    for capability in occupancy.CARDS:
        chosen = {}
        for launch in usual_launches(capability):
            name = launch.kernel.__name__
            channels = launch.constants["CHANNELS"] if "separable" in name else None
            if capability in KINDS_OF_CARD or channels == 3:
                chosen[name, channels] = launch
        found.append((capability, [compile_launch(it, capability) for it in chosen.values()]))
    return found


def headline_kernel(kernels, rule):
    name = f"shrink_{rule}_kernel"
    (kernel,) = [it for it in kernels if it["name"] == name and it["sizes"]["out_width"] == 3840]
    return kernel


def count_compilations(capability):
    """For each kernel, how many versions the JIT would have compiled after each image."""
    prior = random_prior(1, 7)
    separable = separable_model(1, 0, "random")  # with every kind of fusion
    prior.backend = separable.backend = "triton"
    images = [torch.zeros(1, 1, height, width) for width, height in PHOTO_SIZES]
    images += [torch.zeros(shape) for shape in ((1, 1, 1, 1), (16, 1, 64, 64), (600, 1, 17, 1))]
    images.append(torch.zeros(2, 1, 99, 99)[..., 1:, 1::2].mT)
    versions, counts = defaultdict(set), []
    for x in images:
        with recorded_launches(capability) as launches:
            prior(x, 0.1)
            prior(x, torch.ones(len(x)))
            prior(x, torch.ones(x.shape))
            separable(x, 0.1)
            separable(x, torch.ones(x.shape))
            run_sides(x)
            classify.on("triton")(x, 1.0)
            constrain_step.on("triton")(x, x, x, 0.0, float(len(x)))
            run_estimate(torch.zeros(len(x), 1, 16, 16), len(x))
            restore_tone.on("triton")(*2 * [x[:1].expand(-1, 3, -1, -1)], torch.zeros(1, 2))
        for launch in launches:
            versions[launch.kernel.__name__].add(specialise(launch, capability)[0].hash())
        counts.append({name: len(found) for name, found in versions.items()})
    return counts


def in_compiler_process(function, *numbers):
    """Runs a function of this file in another process, since this one may be interpreting."""
    settings = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, __file__, function.__name__, *map(str, numbers)]
    return json.loads(subprocess.check_output(command, env=settings))


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*map(int, sys.argv[2:]))))
