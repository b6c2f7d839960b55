"""Options, folders and the rules that keep files safe."""

import errno
import os
import signal
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from file_samples import noisy, png_bytes, png_chunks
from PIL import Image

import patchpca
from patchpca.files import planning, saving

IMAGE = noisy(32, 40, 3)
EXTENSIONS = ("png", "jpg", "webp", "avif", "heic", "tif", "npy")


def save(name, pixels=IMAGE):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        if path.suffix.lower() == ".npy":
            np.save(file, pixels)
        elif path.suffix.lower() == ".heic":
            pytest.importorskip("pillow_heif").from_pillow(Image.fromarray(pixels)).save(file)
        else:
            Image.fromarray(pixels).save(file, Image.registered_extensions()[path.suffix.lower()])
    return path


def load(name):
    with Image.open(name) as image:
        return np.asarray(image)


def listing(folder):
    return sorted(p.relative_to(folder).as_posix() for p in Path(folder).rglob("*") if p.is_file())


@pytest.mark.parametrize(
    "options",
    [{}, {"sigma": 4}, {"strength": 0.5}, {"quality": "fast"}, {"backend": "torch"}],
    ids=str,
)
def test_options_mirror_the_function(denoise, options):
    flags = [f"--{name}={value}" for name, value in options.items()]
    result = denoise(save("a.png"), "b.png", "--device", "cpu", *flags)
    np.testing.assert_array_equal(load("b.png"), patchpca.denoise(IMAGE, **options))
    level = options.get("sigma") or patchpca.estimate_noise(IMAGE).sigma
    assert f"noise {level:.4g}" in result.out


def test_shipped_and_saved_models(denoise, refuse):
    models = {
        "rgb": patchpca.PatchPCA.load("rgb"),
        "gray": patchpca.PatchPCA.load("gray"),
        "prior.safetensors": patchpca.PatchPCA.load("rgb", patch_size=5),
        "rule.safetensors": patchpca.AdaptivePatchPCA.load("rgb", "fast"),
    }
    for name, model in models.items():
        if "." in name:
            model.save(name)
        denoise(save("a.png"), "b.png", "--model", name, "--overwrite")
        expected = patchpca.denoise(
            IMAGE, model=model, color="auto" if model.channels > 1 else False
        )
        np.testing.assert_allclose(load("b.png"), expected, atol=1)  # a tie may round either way
    assert "3 channels" in refuse(save("grey.png", IMAGE[..., 0]), "c.png", "--model", "rgb")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--sigma", "-1"], "--sigma"),
        (["--sigma", "nan"], "--sigma"),
        (["--strength", "inf"], "--strength"),
        (["--model", "nothing"], "nothing"),
        (["--model", "a.png"], "not a patchpca model"),
        (["--device", "abacus"], "abacus"),
        (["--device", "cpu", "--backend", "cuda"], "backend 'cuda'"),
        (["--axes", "YXS"], "--axes is for"),
        (["--axes", "YYX"], "different letter"),
        (["--max-megapixels", "0"], "above zero"),
        (["--cluster", "somewhere"], "only Zarr"),
    ],
)
def test_bad_options(refuse, options, cause):
    assert cause in refuse(save("a.png"), "b.png", *options)


def test_bad_paths(refuse):
    save("in/a.png")
    Path("empty").mkdir()
    Path("notes.txt").write_text("hello")
    Path("out/a.png").mkdir(parents=True)
    assert "no file or folder named 'gone.png'" in refuse("gone.png", "b.png")
    assert "no images" in refuse("empty", "out")
    assert "not an image" in refuse("notes.txt", "b.png")
    assert "cannot tell the format" in refuse("in/a.png", "b.bmp")
    assert "folder is needed" in refuse("in", "b.png")
    assert "folder is needed" in refuse("in", "notes.txt")
    assert "never replaced" in refuse("in", "out", "--overwrite")


@pytest.mark.parametrize("threads", [1, 3])
def test_folder_run_goes_on_past_bad_files(run, threads):
    good = ["Été 2024/[bold]a[1].PNG", "Été 2024/deep/b.Tiff", "c.JPG", "c.png", "d.NPY", "e.webp"]
    for name in good:
        save(Path("in", name))
    for name in ("notes.txt", "._c.png", "bad.png", "empty.tif", "film.MOV"):
        Path("in", name).write_bytes(b"" if "empty" in name else b"not a picture")
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        result = run("denoise", "in", "-o", "out")
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)

    assert result.code == 1
    assert listing("out") == sorted(good)
    np.testing.assert_array_equal(load("out/c.png"), patchpca.denoise(IMAGE))
    assert all(f"{Path('in', name)} -> {Path('out', name)} (noise " in result.out for name in good)
    assert "[8/8]" in result.out and "6 of 8" in result.out and "(.mov, .txt)" in result.out
    first, second = result.err.splitlines()
    assert f"'in{os.sep}bad.png'" in first and f"'in{os.sep}empty.tif'" in second


@pytest.mark.skipif(os.name != "posix", reason="Windows allows no such names")
def test_names_cannot_drive_the_terminal(run):
    name = "a\x1b[2J\nb" + os.fsdecode(b"\xff") + ".png"
    save(Path("in", name))
    Path("in/c\x1b]0;x.png").write_text("no")
    result = run("denoise", "in", "-o", "out")
    assert Path("out", name).exists()
    assert "a\\x1b[2J\\nb" in result.out and "\x1b" not in result.out + result.err


def test_output_folder_inside_the_input_is_not_input(denoise):
    save("in/a.png")
    if os.name == "posix":
        Path("in/loop").symlink_to(Path("in").resolve())
    for _ in range(2):
        denoise("in", "in/out", "--overwrite")
    assert listing("in/out") == ["a.png"]


def test_nothing_is_overwritten_unasked(denoise, refuse):
    save("a.png").chmod(0o600)
    mode = Path("a.png").stat().st_mode
    Path("b.png").write_text("precious")
    for target in ("b.png", "a.png", "."):
        assert "--overwrite" in refuse("a.png", target)
    denoise("a.png", "a.png", "--overwrite")
    np.testing.assert_array_equal(load("a.png"), patchpca.denoise(IMAGE))
    assert Path("a.png").stat().st_mode == mode


def test_two_inputs_never_land_on_one_output(run, monkeypatch):
    for name in ("x/a.png", "y/a.png", "z/A.png", "x/x/a.png"):
        save(name)
    result = run("denoise", "x/a.png", "y/a.png", "-o", "out", "--overwrite")
    assert result.code == 1 and "would both be written" in result.err
    result = run("denoise", "x/x", "x/a.png", "-o", "x", "--overwrite")
    assert result.code == 1 and "over the input" in result.err
    monkeypatch.setattr(planning, "_ignores_case", lambda folder: True)
    result = run("denoise", "y", "z", "-o", "out", "--overwrite")
    assert result.code == 1 and "would both be written" in result.err
    assert not Path("out").exists()


def test_file_that_appears_meanwhile_is_not_overwritten(run, monkeypatch):
    monkeypatch.setattr(
        saving,
        "write",
        lambda partial, *_: [p.write_text(str(p)) for p in (partial, Path("b.png"))],
    )
    assert run("denoise", save("a.png"), "-o", "b.png").code == 1
    assert Path("b.png").read_text() == "b.png"


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_full_disk_loses_nothing(refuse, monkeypatch, extension):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    save("a.png")
    save(f"b.{extension}", IMAGE[:16])
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in refuse("a.png", f"b.{extension}", "--overwrite")


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_write_that_fails_midway_loses_nothing(refuse, extension):
    resource = pytest.importorskip("resource")
    save("a.png", noisy(100, 100, 3))
    save(f"b.{extension}", IMAGE[:16])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        message = refuse("a.png", f"b.{extension}", "--overwrite", "--sigma", 0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "a.png" in message


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_leaves_the_old_file(run, monkeypatch, number):
    tifffile.imwrite("a.tif", noisy(5, 16, 16))
    Path("b.tif").write_text("old")
    calls = []

    def interrupted(source, settings):
        calls.append(source)
        if len(calls) == 3:
            signal.raise_signal(number)
        return source.image

    monkeypatch.setattr("patchpca.denoising.denoise_source", interrupted)
    assert run("denoise", "a.tif", "-o", "b.tif", "--overwrite").code == 128 + number
    assert sorted(path.name for path in Path().iterdir()) == ["a.tif", "b.tif"]
    assert Path("b.tif").read_text() == "old"


@pytest.mark.parametrize("share", [0, 0.02, 0.5, 0.98])
@pytest.mark.parametrize("extension", EXTENSIONS)
def test_truncated_file_is_an_error(refuse, extension, share):
    path = save(f"a.{extension}", noisy(96, 96, 3))
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    assert "truncated" in refuse(path, f"b.{extension}")


def enormous(extension):
    data = save(f"a.{extension}", IMAGE).read_bytes()
    if extension == "png":
        (kind, header), *rest = png_chunks(data)
        return png_bytes([(kind, struct.pack(">2I", 60000, 60000) + header[8:]), *rest])
    if extension == "jpg":
        return data.replace(struct.pack(">B2H", 8, 32, 40), struct.pack(">B2H", 8, 60000, 60000))
    with tifffile.TiffFile("a.tif", mode="r+") as tiff:
        for name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            tiff.pages[0].tags[name].overwrite(60000)
    return Path("a.tif").read_bytes()


@pytest.mark.parametrize("extension", ["png", "jpg", "tif"])
def test_enormous_header_is_refused(refuse, extension):
    Path(f"a.{extension}").write_bytes(enormous(extension))
    assert "3,600 megapixels" in refuse(f"a.{extension}", f"b.{extension}")


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_limit_is_adjustable(denoise, refuse, extension):
    source = save(f"a.{extension}")
    assert "--max-megapixels" in refuse(source, "b.png", "--max-megapixels", 0.001)
    denoise(source, "b.png", "--max-megapixels", 0.002)


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], "torch imagecodecs tifffile dask zarr"),
        (["denoise", "--help"], "torch imagecodecs tifffile dask zarr"),
        (["denoise", "a.png", "-o", "b.png"], "torch dask"),  # refusing a header is quick, too
    ],
)
def test_answers_without_slow_imports(run, arguments, unwanted):
    Path("a.png").write_bytes(enormous("png"))
    command = [sys.executable, "-X", "importtime", "-m", "patchpca", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported and not imported & set(unwanted.split())
    assert "Usage:" in result.stdout or "over the limit" in result.stderr


def test_demo_runs_twice_but_spares_other_files(run):
    for _ in range(2):
        result = run("demo")
        assert result.code == 0
    report = dict(line.split(":", 1) for line in result.out.splitlines() if ":" in line)
    before, after = (float(part.split()[0]) for part in report["PSNR"].split(","))
    assert after > before + 8
    assert patchpca.available_backends()[report["Backend"].split()[0]] is None
    assert load("demo.png").shape[1:] == (1024, 3)

    save("demo.png")
    assert "--overwrite" in run("demo").err
    np.testing.assert_array_equal(load("demo.png"), IMAGE)
