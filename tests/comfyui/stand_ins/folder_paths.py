"""A stand-in for ComfyUI's module of this name."""

from pathlib import Path

models_dir, output_directory = "models", "output"
folders = {}


def get_output_directory():
    return output_directory


def add_model_folder_path(folder_name, full_folder_path):
    folders.setdefault(folder_name, {})[Path(full_folder_path)] = None


def get_filename_list(folder_name):
    found = (path.relative_to(root) for root in folders[folder_name] for path in root.rglob("*.*"))
    return sorted(set(map(str, found)))


def get_folder_paths(folder_name):
    return list(map(str, folders[folder_name]))


def get_save_image_path(filename_prefix, output_dir):
    start = Path(output_dir, filename_prefix).resolve()
    if not start.parent.is_relative_to(Path(output_dir).resolve()):
        raise Exception("Saving image outside the output folder is not allowed.")
    start.parent.mkdir(parents=True, exist_ok=True)
    used = (path.name.split("_")[-2] for path in start.parent.glob(f"{start.name}_*_.*"))
    return str(start.parent), start.name, max(map(int, used), default=0) + 1, "", filename_prefix
