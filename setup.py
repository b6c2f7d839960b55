"""Builds the two native modules. Neither sees torch, so one wheel serves every torch version."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError, PlatformError

# The platforms of our wheels, with zig's name for each.
ZIG_TARGETS = {
    "manylinux_2_28_x86_64": "x86_64-linux-gnu.2.28",
    "manylinux_2_28_aarch64": "aarch64-linux-gnu.2.28",
    "macosx_11_0_arm64": "aarch64-macos.11.0",
    "win_amd64": "x86_64-windows-gnu",
}
# Visual Studio cannot compile our vector types, so on Windows pip fetches zig.
IS_WINDOWS_WITH_ZIG = sysconfig.get_platform() == "win-amd64" and find_spec("ziglang")
# The platform that zig builds for. With none, the system's compiler builds for this machine.
PLATFORM = os.environ.get("PATCHPCA_PLATFORM", "win_amd64" if IS_WINDOWS_WITH_ZIG else "")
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
            self.warn("no GCC-compatible C++ compiler: building without native code")
            self.extensions = []
        elif reason := self.cuda_refusal():
            self.warn(f'building without the "cuda" backend, because {reason}')
            self.extensions = [e for e in self.extensions if e.name != CUDA.name]
        super().build_extensions()

    def has_compiler(self) -> bool:
        with TemporaryDirectory() as folder:
            probe = Path(folder, "probe.cpp")
            probe.write_text("#include <vector>\n__attribute__((used)) int x;\n")
            try:
                self.compiler.compile([str(probe)], output_dir=folder)
            except (CCompilerError, ExecError, PlatformError, OSError):
                return False
        return True

    def cuda_refusal(self) -> str | None:
        return nvcc_refusal(CUDA)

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


def zig(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "ziglang", *arguments], check=True)


def cuda_objects(folder: Path) -> list[str | Path]:
    """The compiled CUDA module and its runtime. nvcc would link them to this machine's glibc."""
    command = [*nvcc_command(CUDA, CUDA.sources, folder / "cuda.o"), "--compile"]
    subprocess.run(command, check=True)
    plan = subprocess.run([*command, "--dryrun"], capture_output=True, text=True).stderr
    return [folder / "cuda.o", *re.findall(r'"(-L.+?)"', plan), "-lcudart_static"]


def link_arguments(folder: Path) -> list[str | Path]:
    if PLATFORM.startswith("macosx"):
        return ["-undefined", "dynamic_lookup", "-Wl,-install_name,_cpu.abi3.so"]
    if PLATFORM.startswith("manylinux"):
        # Otherwise the `new` of torch's C++ library would stand in for that of ours.
        (folder / "exports").write_text("{ global: PyInit_*; local: *; };")
        return [f"-Wl,--version-script={folder / 'exports'}"]
    # Windows must be told which names to look up in python3.dll.
    header = Path("csrc/stable_abi.h").read_text("utf-8")
    names = re.findall(r"^PYTHON_API .*?(\w+)[(;]", header, re.MULTILINE)
    exports, library = folder / "python3.def", folder / "python3.lib"
    exports.write_text("\n".join(["LIBRARY python3.dll", "EXPORTS", *names]))
    zig("dlltool", "-m", "i386:x86-64", "-d", exports, "-l", library)
    return [library]


class BuildWithZig(BuildNative):
    """Builds for PLATFORM, on any machine. The C++ library is linked into each module."""

    def has_compiler(self) -> bool:
        return True

    def cuda_refusal(self) -> str | None:
        if (PLATFORM, sysconfig.get_platform()) != ("manylinux_2_28_x86_64", "linux-x86_64"):
            return f"it is not built for {PLATFORM}"
        return super().cuda_refusal()

    def get_ext_filename(self, fullname: str) -> str:
        suffix = ".pyd" if PLATFORM == "win_amd64" else ".abi3.so"
        return str(Path(*fullname.split("."))) + suffix

    def build_extension(self, extension: Extension) -> None:
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory() as name:  # for what the linker writes beside a module
            folder = Path(name)
            inputs: list[str | Path] = [*extension.extra_compile_args, *extension.sources]
            if extension.name == CUDA.name:
                inputs = ["-O3", *cuda_objects(folder)]
            inputs += link_arguments(folder)
            module = folder / target.name
            zig("c++", "-target", ZIG_TARGETS[PLATFORM], "-shared", "-s", *inputs, "-o", module)
            shutil.copy(module, target)


# kernels/ has no __init__.py and is installed under our name: a top-level package called
# "kernels" would shadow the one that transformers imports.
setup(
    packages=[
        *find_packages(include=["patchpca*"]),
        *("patchpca.kernels", "patchpca.models.weights", "patchpca.comfyui.web"),
    ],
    package_dir={"patchpca.kernels": "kernels"},
    ext_modules=[CPU, CUDA],
    cmdclass={"build_ext": BuildWithZig if PLATFORM else BuildNative},
    options={
        "build_ext": {"parallel": 2},
        "bdist_wheel": {"py_limited_api": "cp311", "plat_name": PLATFORM or None},
    },
)
