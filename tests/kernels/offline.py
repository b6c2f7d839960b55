"""Compiles Triton launches for cards that are not here, and reads a binary's resource use."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from patchpca import AdaptivePatchPCA
from patchpca.models.adaptive import QUALITIES
from patchpca.ops.backends import triton_launch
from patchpca.validation.cases import random_prior

CUOBJDUMP = triton.knobs.nvidia.cuobjdump.path
WITH_NVDISASM = os.environ | {"NVDISASM_PATH": str(Path(CUOBJDUMP).parent)}


def dump(option, path):
    return subprocess.check_output([CUOBJDUMP, option, path], text=True, env=WITH_NVDISASM)


def compile_launch(launch, capability):
    """The kernel as the JIT would specialise it for these very arguments."""
    target = GPUTarget("cuda", capability, 32)
    backend, kernel = make_backend(target), launch.kernel
    keywords = launch.keywords
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialisation, options = bind(*launch.arguments, **keywords)
    options, signature, constants, attributes = kernel._pack_args(
        backend, keywords, bound, specialisation, options
    )
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, attributes), target, options.__dict__
    )
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        usage = dump("-res-usage", cubin)
    return {
        "name": kernel.__name__,
        "constants": launch.constants,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": compiled.metadata.shared,
        "tensor_cores": "mma" in compiled.asm["ptx"],
    }


def planned_launches():
    """What the shipped models, and priors of the usual sizes, would launch."""
    launches = {}

    def recorder(plan):
        def record(out, *operands):
            launch = plan(out.zero_(), *operands)
            launches[launch.kernel.__name__, *launch.constants.values()] = launch

        return record

    with patch.multiple(
        triton_launch,
        stencil=recorder(triton_launch.plan_stencil),
        shrink=recorder(triton_launch.plan_shrink),
        unavailable=lambda: None,
        _refuses_device=lambda x: None,
    ):
        for channels, p, stride in [
            (3, 7, 1),
            (3, 15, 1),
            (4, 5, 1),
            (1, 7, 1),
            (3, 8, 2),
            (1, 13, 3),
        ]:
            prior = random_prior(channels, p)
            prior.stride, prior.backend = stride, "triton"
            prior(torch.zeros(1, channels, 250, 250), 0.1)
        prior = random_prior(3, 7)
        prior.backend = "triton"
        prior(torch.zeros(1, 3, 32, 32), 0.1)
        prior(torch.zeros(1, 3, 32, 32), torch.ones(1, 1, 32, 32))
        for name, channels in (("rgb", 3), ("gray", 1)):
            for quality in QUALITIES:
                AdaptivePatchPCA.load(name, quality, "triton")(
                    torch.zeros(1, channels, 250, 250), 0.1
                )
    return launches.values()


if __name__ == "__main__":
    print(json.dumps([compile_launch(launch, int(sys.argv[1])) for launch in planned_launches()]))
