"""ComfyUI's entry to this repository, when it is cloned into custom_nodes. See docs/comfyui.md.

The package itself is in patchpca/. This folder never goes on sys.path, where its kernels/, tests/
and docs/ would hide other packages of those names.
"""

import logging
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).resolve().parent


def _installed() -> ModuleSpec | None:
    """An installed copy that has the nodes. It is preferred, since its kernels are compiled."""
    search_path = sys.path[:]
    # In the folder above, a clone that is called patchpca would find itself.
    sys.path[:] = [entry for entry in search_path if Path(entry).resolve() != _ROOT.parent]
    try:
        spec = find_spec("patchpca")
    finally:
        sys.path[:] = search_path
    has_nodes = spec and spec.origin and Path(spec.origin).with_name("comfyui").is_dir()
    return spec if has_nodes else None


def _import_package() -> None:
    own = _ROOT / "patchpca" / "__init__.py"
    spec = _installed() or spec_from_file_location("patchpca", own)
    if Path(spec.origin).resolve() == own:
        # patchpca/kernels is a link to this folder, and Git on Windows makes a text file of it.
        kernels = ModuleSpec("patchpca.kernels", None)
        kernels.submodule_search_locations = [str(_ROOT / "kernels")]
        sys.modules[kernels.name] = module_from_spec(kernels)
    sys.modules["patchpca"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["patchpca"])


def __getattr__(name: str) -> Any:
    """Load the nodes only when ComfyUI asks for them, since other tools import this file too."""
    if name not in ("NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "WEB_DIRECTORY"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if sys.version_info < (3, 11):  # noqa: UP036 (ComfyUI also runs on older ones)
        raise ImportError(f"patchpca needs Python 3.11 or later, and this is {sys.version}")
    if "patchpca" not in sys.modules:
        _import_package()
    folder = sys.modules["patchpca"].__path__[0]
    if find_spec("patchpca.comfyui") is None:
        raise ImportError(
            f"other code has already imported the patchpca in '{folder}', which is too old to "
            "have the nodes: upgrade or uninstall it"
        )
    logging.info("patchpca: using the package in %s", folder)
    nodes = import_module("patchpca.comfyui")
    globals().update({offered: getattr(nodes, offered) for offered in nodes.__all__})
    return getattr(nodes, name)


# From the folder above a clone of this name, `import patchpca` finds this file first.
if __name__ == "patchpca":
    del sys.modules["patchpca"]
    _import_package()
