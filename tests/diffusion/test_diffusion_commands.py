import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from patchpca import AdaptivePatchPCA, PatchPCA, diffusion, files
from patchpca.cli import main


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, rgb):
    """A folder with photos/0.png to 2.png, the layouts of those seeds at 64×64."""
    pytest.importorskip("imagecodecs")
    monkeypatch.chdir(tmp_path)
    for seed, layout in enumerate(diffusion.preview(diffusion.noise(range(3), (3, 64, 64)), rgb)):
        files.write_picture(f"photos/{seed}.png", layout / 2 + 0.5)


@pytest.fixture
def run(capsys):
    def command(line, status=0, stream="out"):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main(line.split())
        printed = capsys.readouterr()
        assert exit_info.value.code == status, printed.err
        return printed.err if status else getattr(printed, stream)

    return command


def test_preview_shows_each_seeds_layout(run, correlation):
    run("preview --seeds 2,0-1")
    sheet = files.read_picture("preview.png", 3)[None]
    for seed, (top, left) in {2: (4, 4), 0: (4, 136), 1: (152, 4)}.items():
        tile = sheet[..., top : top + 128, left : left + 128]
        assert correlation(tile, files.read_picture(f"photos/{seed}.png", 3)[None]) > 0.99
    assert sheet[..., 133:148, 4:60].min() < 0.5, "the label"


def test_raw_samples_have_more_grain(run):
    run("preview --seeds 0 --prior gray --size 96x48")
    run("preview --seeds 0 --prior gray --size 96x48 --raw -o raw.png")
    smooth, raw = (
        files.read_picture(name, 1)[:, 4:68, 4:132] for name in ("preview.png", "raw.png")
    )
    assert raw.diff().abs().mean() > 1.3 * smooth.diff().abs().mean()


def test_search_lists_the_best_seed_first(run):
    lines = run("search photos/2.png --seeds 0-99 --top 3 --sheet best.png").splitlines()
    assert len(lines) == 3
    assert lines[0].split()[0] == "2"
    assert Image.open("best.png").size == (4 * 260 + 4, 2 * 280 + 2 * 24 + 4)


def test_search_warns_of_a_featureless_reference(run):
    files.write_picture("grain.png", 0.5 + 0.1 * diffusion.noise(0, (3, 256, 256))[0])
    assert "no seed is really the best" in run("search grain.png --seeds 0-9", stream="err")
    assert "warning" not in run("search photos/2.png --seeds 0-9", stream="err")


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("z.pt", torch.load),
        ("z.npy", lambda path: torch.from_numpy(np.load(path))),
        ("z.safetensors", lambda path: load_file(path)["latents"]),
    ],
)
def test_align_saves_the_librarys_noise(run, rgb, name, load):
    run(f"align photos/1.png --seed 9 --strength 0.5 -o {name}")
    reference = files.read_picture("photos/1.png", 3) * 2 - 1
    expected = diffusion.align(diffusion.noise(9, (3, 64, 64)), reference, rgb, 0.5)
    torch.testing.assert_close(load(name), expected)


@pytest.mark.parametrize("mode", ["1", "LA", "P", "RGBA"])
def test_references_and_masks_of_any_mode_and_aspect(run, mode):
    Image.open("photos/0.png").resize((301, 77)).convert(mode).save("odd.png")
    Image.fromarray(np.tile(np.arange(100) < 50, (100, 1))).save("mask.png")
    run("align odd.png --mask mask.png --size 48x32")
    change = torch.load("noise.pt") - diffusion.noise(0, (3, 32, 48))
    assert change[..., :23].abs().mean() > 0.02
    assert not change[..., 26:].any()


def test_a_network_sets_the_size_and_adds_generations(run, diffusers, make_unet):
    diffusers.DDPMPipeline(make_unet(), diffusers.DDPMScheduler()).save_pretrained("net")
    run("align photos/0.png --network net --steps 2")
    assert torch.load("noise.pt").shape == (1, 3, 16, 16)
    assert Image.open("noise.png").size == (5 * 132 + 4, 152)
    run("search photos/0.png --network net --steps 2 --seeds 0-3 --top 1")
    assert Image.open("search.png").size == (3 * 260 + 4, 2 * 280 + 2 * 24 + 4)
    assert "4 channels and the network has 3" in run("preview --network net --prior sd-vae", 1)
    assert "multiple of 2" in run("preview --network net --size 15", 1)


def test_fit_matches_the_library(run):
    run("fit photos --patch-size 3")
    pictures = [files.read_picture(f"photos/{seed}.png", 3) * 2 - 1 for seed in range(3)]
    fitted = PatchPCA.load("prior.safetensors")
    assert fitted.value_range == (-1, 1)
    torch.testing.assert_close(fitted.covariance, PatchPCA.fit(pictures, 3).covariance)


@pytest.mark.parametrize(
    ("option", "side", "note"),
    [("", 8, "so it is 8"), ("--patch-size 9", 9, "432 patches, and 486 would do")],
)
def test_fit_says_when_it_has_few_pixels(run, option, side, note):
    assert note in run(f"fit photos --size 20 {option}", stream="err")
    assert PatchPCA.load("prior.safetensors").patch_size == side


def test_fit_adaptive(run):
    run("fit photos --adaptive --gray --quality fast --steps 2 -o models/mine.safetensors")
    assert AdaptivePatchPCA.load("models/mine.safetensors").channels == 1


def test_a_latent_prior_finds_its_vae_and_refuses_another(run, make_vae, monkeypatch):
    make_vae().save_pretrained("model/vae")
    make_vae(1).save_pretrained("other")
    said = run("fit photos --vae model#vae --size 32 --patch-size 3", stream="err")
    assert re.search(r"^warning: too few pictures .* there are 3, and 8 would do$", said, re.M)
    assert "encodes differently" in run("preview --prior prior.safetensors --vae other", 1)
    monkeypatch.chdir("photos")
    run("align 0.png --prior ../prior.safetensors --size 64x32 --sheet both.png")
    assert torch.load("noise.pt").shape == (1, 4, 16, 32)
    assert run("search 0.png --prior ../prior.safetensors --size 32 --seeds 5").startswith("5 ")


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("preview", "preview.png"),
        ("align photos/0.png", "noise.pt"),
        ("search photos/0.png --seeds 0-3 --sheet best.png", "best.png"),
        ("fit photos --patch-size 2", "prior.safetensors"),
    ],
)
def test_nothing_is_overwritten_unasked(run, line, name):
    Path(name).write_bytes(b"mine")
    assert "--overwrite" in run(line, 1)
    assert Path(name).read_bytes() == b"mine"
    run(f"{line} --overwrite")
    assert Path(name).read_bytes() != b"mine"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("preview --seeds 5-2", "seeds must look like"),
        ("preview --seeds 0-99999999999", "a sheet holds"),
        ("preview --size big", "--size must be"),
        ("preview --prior [red]none", "'[red]none'"),
        ("align photos/0.png -o z.txt", "must end in .pt"),
        ("align photos/0.png --sheet photos/0.png --overwrite", "both an input and an output"),
        ("align missing.png", "missing.png"),
        ("fit photos --size 8", "the fit needs 15"),
        ("fit photos --size 20 --patch-size 15", "they hold 108 patches, and 1,350 would do"),
        ("preview --prior sdxl", "the shipped ones are rgb, gray, sd-vae"),
        ("fit photos --adaptive --patch-size 5", "takes no --vae or --patch-size"),
        ("fit photos --steps 5", "go with --adaptive"),
    ],
)
def test_bad_input_gets_one_line(run, line, message):
    (error,) = run(line, 1).splitlines()
    assert message in error


def test_the_commands_load_without_torch():
    code = "import sys, patchpca.cli.diffusion, patchpca.cli.fit; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
