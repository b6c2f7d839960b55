"""The repository as a clone in custom_nodes, and what its root __init__.py must leave alone."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LIBRARIES = [entry for entry in sys.path if entry.endswith("-packages")]

# What ComfyUI's loader does. Old versions name a folder's module by the folder's name alone.
LOADER = """
import importlib.util, json, os, sys

scripts = []

def load(path, by_name_alone=False):
    if os.path.isfile(path):
        name, file = os.path.splitext(path)[0], path
    else:
        name = os.path.basename(path) if by_name_alone else path.replace(".", "_x_")
        file = os.path.join(path, "__init__.py")
    spec = importlib.util.spec_from_file_location(name, file)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    before = sys.path[:]
    spec.loader.exec_module(module)
    if hasattr(module, "WEB_DIRECTORY"):
        scripts.extend(os.listdir(os.path.join(os.path.dirname(file), module.WEB_DIRECTORY)))
    assert module.NODE_CLASS_MAPPINGS.keys() == module.NODE_DISPLAY_NAME_MAPPINGS.keys()
    assert sys.path == before
    return module.NODE_CLASS_MAPPINGS
"""

# Nodes that need no torch, and say which copy they are from.
LIGHT_NODES = """
__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
NODE_CLASS_MAPPINGS = NODE_DISPLAY_NAME_MAPPINGS = {"file": __file__}
"""


def python(*arguments, cwd, path=()):
    """Under -S nothing is installed but what `path` holds, not even an editable patchpca."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    command = [sys.executable, "-S", *arguments]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def printed(code, **options):
    done = python("-c", LOADER + code, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def light_copy(folder, nodes=True):
    (folder / "patchpca").mkdir(parents=True)
    shutil.copy(ROOT / "patchpca/__init__.py", folder / "patchpca")
    if nodes:
        (folder / "patchpca/comfyui").mkdir()
        (folder / "patchpca/comfyui/__init__.py").write_text(LIGHT_NODES)
    return folder


def light_clone(folder):
    shutil.copy(ROOT / "__init__.py", light_copy(folder))
    return folder


@pytest.mark.skipif(
    any(Path(folder, "patchpca").exists() for folder in LIBRARIES), reason="patchpca is installed"
)
def test_a_bare_clone_runs_on_what_comfyui_has(comfyui):
    clone = comfyui / "custom_nodes" / "ComfyUI-patchpca"
    unbuilt = shutil.ignore_patterns("*.so", "*.pyd", "__pycache__", "kernels")
    shutil.copytree(ROOT / "patchpca", clone / "patchpca", ignore=unbuilt)
    shutil.copytree(ROOT / "kernels", clone / "kernels")
    shutil.copy(ROOT / "__init__.py", clone)
    (clone / "patchpca/kernels").write_text("../kernels")  # the link, as Git on Windows leaves it
    code = f"""
absent = "skimage typer rich tifffile imagecodecs diffusers cv2 dask triton"
sys.modules.update(dict.fromkeys(absent.split()))
import torch
nodes = load({str(clone)!r})
kernel = importlib.util.find_spec("patchpca.kernels.stencil")
for node in nodes.values():
    json.dumps(node.INPUT_TYPES())
with torch.inference_mode():
    noisy = 0.5 + 0.05 * torch.randn(1, 64, 64, 3)
    (out,) = nodes["PatchPCADenoise"]().run(noisy, sigma=0, video=False)
simd = sys.modules["patchpca"].available_backends()["simd"]
print(json.dumps([len(nodes), scripts, kernel.origin, simd, out.std().item()]))
"""
    output = printed(code, cwd=comfyui, path=[Path(__file__).with_name("stand_ins"), *LIBRARIES])
    count, scripts, kernel, simd_refusal, deviation = json.loads(output)
    assert count == 7 and scripts == ["messages.js"] and Path(kernel).parent == clone / "kernels"
    assert simd_refusal and deviation < 0.01


@pytest.mark.parametrize("old_loader", [False, True])
@pytest.mark.parametrize("name", ["patchpca", "ComfyUI-patchpca", "patchpca-0.1.0"])
@pytest.mark.parametrize("installed", ["none", "older", "with nodes"])
def test_an_installed_copy_is_used_if_it_has_the_nodes(comfyui, installed, name, old_loader):
    clone, site = light_clone(comfyui / "custom_nodes" / name), comfyui / "site"
    if installed != "none":
        light_copy(site, nodes=installed == "with nodes")
    # Some other nodes put custom_nodes itself on the path.
    code = f"print(load({str(clone)!r}, {old_loader})['file'])"
    used = printed(code, cwd=comfyui, path=[clone.parent, site])
    assert Path(used).parents[2] == (site if installed == "with nodes" else clone)


def test_an_older_copy_that_is_in_use_is_named(comfyui):
    clone, site = light_clone(comfyui / "custom_nodes/x"), light_copy(comfyui / "site", nodes=False)
    done = python("-c", f"{LOADER}import patchpca\nload({str(clone)!r})", cwd=comfyui, path=[site])
    assert f"the patchpca in '{site / 'patchpca'}', which is too old" in done.stderr


def test_an_older_python_is_named(comfyui):
    clone = light_clone(comfyui / "custom_nodes/x")
    done = python("-c", f"{LOADER}sys.version_info = 3, 10\nload({str(clone)!r})", cwd=comfyui)
    assert "patchpca needs Python 3.11" in done.stderr


@pytest.mark.parametrize("name", ["patchpca.py", "patchpca_nodes/__init__.py"])
def test_the_manuals_one_line_loads_the_nodes(tmp_path, name):
    line = "from patchpca.comfyui import *"
    assert line in (ROOT / "docs/comfyui.md").read_text("utf-8")
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(line)
    loader = {}
    exec(LOADER, loader)
    assert "PatchPCADenoise" in loader["load"](str(tmp_path / Path(name).parts[0]))
    assert loader["scripts"] == ["messages.js"]


def test_the_manager_installs_only_what_video_needs():
    lines = (ROOT / "requirements.txt").read_text("utf-8").splitlines()
    (wanted,) = (line for line in lines if not line.startswith("#"))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert wanted.startswith("opencv") and wanted in project["optional-dependencies"]["video"]


def test_the_package_imports_from_the_folder_above_a_clone(tmp_path):
    clone = light_clone(tmp_path / "patchpca")
    shutil.copy(clone / "patchpca/comfyui/__init__.py", clone / "patchpca/part.py")
    (clone / "patchpca/__main__.py").write_text("print('the command')")
    code = "import patchpca.part; print(patchpca.__file__, 'denoise' in dir(patchpca))"
    assert printed(code, cwd=tmp_path) == f"{clone / 'patchpca/__init__.py'} True"
    assert python("-m", "patchpca", cwd=tmp_path).stdout.strip() == "the command"


def test_pytest_does_not_take_the_checkout_for_the_package(tmp_path):
    clone = light_clone(tmp_path / "patchpca")
    for file in ("pyproject.toml", "tests/conftest.py"):
        (clone / file).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / file, clone / file)
    # Any of these would join the root's, and pytest would look for patchpca.benchmarks.
    assert list(ROOT.glob("*/__init__.py")) == [ROOT / "patchpca/__init__.py"]
    (clone / "tests/test_imports.py").write_text(
        "def test_imports():\n"
        "    import sys, patchpca\n"
        f"    assert patchpca.__file__ == {str(clone / 'patchpca/__init__.py')!r}\n"
        f"    assert {str(tmp_path)!r} not in sys.path\n"
    )
    done = python("-m", "pytest", cwd=clone, path=LIBRARIES)
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr
