"""Builds the two native modules. Neither sees torch, so one wheel serves every torch version."""

import re
import shutil
import subprocess
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError, PlatformError

LIMITED_API = "0x030B0000"
# Cards share a form of PTX, which saves half of their build time. sm_89 runs the code of sm_86.
CUDA_TARGETS = [
    "-gencode=arch=compute_75,code=sm_75",
    "-gencode=arch=compute_80,code=[sm_80,sm_86]",
    "-gencode=arch=compute_90,code=[sm_90,compute_90]",
]


def files(pattern: str) -> list[str]:
    return sorted(path.as_posix() for path in Path("csrc").glob(pattern))


def native(name: str, sources: str, flags: list[str]) -> Extension:
    return Extension(
        f"patchpca.{name}",
        files(sources),
        depends=[*files("**/*.h"), "setup.py"],
        define_macros=[("Py_LIMITED_API", LIMITED_API)],
        extra_compile_args=["-std=c++17", "-O3", *flags],
        py_limited_api=True,
        language="c++",
    )


# Python's own -fwrapv keeps the index loops from vectorising, which costs 15%.
CPU = native(
    "_cpu", "cpu/*.cpp", ["-g0", "-fno-wrapv", "-ffp-contract=fast", "-fvisibility=hidden"]
)
# One source needs no device link. With threads, the cards' links race for one temporary file.
CUDA = native("_cuda", "cuda/*.cu", ["--threads=0", "--no-device-link", *CUDA_TARGETS])


def nvcc_command(extension: Extension, sources: list[str], target: Path) -> list[str]:
    # nvcc links too, and statically, so that the module imports without a toolkit or a driver.
    command = ["nvcc", "-shared", "--cudart=static", "-Xcompiler=-fPIC,-fvisibility=hidden"]
    command += [f"-DPy_LIMITED_API={LIMITED_API}", f"-I{sysconfig.get_path('include')}"]
    cards = subprocess.run(["nvcc", "--list-gpu-code"], capture_output=True).stdout.split()
    if b"sm_120" in cards:  # from CUDA 12.8 on. Without it, the driver compiles our PTX.
        command.append("-gencode=arch=compute_90,code=sm_120")
    return [*command, *extension.extra_compile_args, *sources, "-o", str(target)]


def nvcc_refusal(extension: Extension) -> str | None:
    """Why nvcc cannot build an empty kernel with our flags and system headers, if it cannot."""
    if not shutil.which("nvcc"):
        return "nvcc is not on the PATH"
    ours = "".join(Path(name).read_text("utf-8") for name in files("*.h") + files("cuda/*"))
    includes = sorted(set(re.findall(r"^#include <.+>", ours, re.MULTILINE)))
    with TemporaryDirectory() as folder:
        probe = Path(folder, "probe.cu")
        probe.write_text("\n".join([*includes, "__global__ void probe() {}\n"]))
        command = nvcc_command(extension, [str(probe)], probe.with_suffix(".so"))
        run = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if run.returncode:
        return f"nvcc does not support our GPUs or this C++ compiler:\n{run.stdout}{run.stderr}"
    return None


class BuildNative(build_ext):
    """Leaves out a module whose compiler is missing or too old. Our own errors fail the build."""

    def build_extensions(self) -> None:
        if not self.has_compiler():
            self.warn("no GCC-compatible C++ compiler or no Python.h: building without native code")
            self.extensions = []
        elif reason := nvcc_refusal(CUDA):
            self.warn(f'building without the "cuda" backend, because {reason}')
            self.extensions = [e for e in self.extensions if e.name != CUDA.name]
        super().build_extensions()

    def has_compiler(self) -> bool:
        with TemporaryDirectory() as folder:
            probe = Path(folder, "probe.cpp")
            probe.write_text(
                "#include <Python.h>\n#include <vector>\n__attribute__((used)) int x;\n"
            )
            try:
                self.compiler.compile([str(probe)], output_dir=folder)
            except (CCompilerError, ExecError, PlatformError, OSError):
                return False
        return True

    def build_extension(self, extension: Extension) -> None:
        if extension.name != CUDA.name:
            super().build_extension(extension)
            return
        target = Path(self.get_ext_fullpath(extension.name))
        inputs = [*extension.sources, *extension.depends]
        changed = max(Path(name).stat().st_mtime for name in inputs)
        if self.force or not target.exists() or target.stat().st_mtime < changed:
            target.parent.mkdir(parents=True, exist_ok=True)
            subprocess.run(nvcc_command(extension, extension.sources, target), check=True)


# kernels/ has no __init__.py and is installed under our name: a top-level package called
# "kernels" would shadow the one that transformers imports.
setup(
    packages=[*find_packages(include=["patchpca*"]), "patchpca.kernels", "patchpca.models.weights"],
    package_dir={"patchpca.kernels": "kernels"},
    ext_modules=[CPU, CUDA],
    cmdclass={"build_ext": BuildNative},
    options={"build_ext": {"parallel": 2}, "bdist_wheel": {"py_limited_api": "cp311"}},
)
