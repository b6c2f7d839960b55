import pytest
import torch

from patchpca.diffusion import sheets


@pytest.fixture
def tiles(monkeypatch):
    """The labelled tiles that `search_sheet` draws."""

    def drawn(*arguments):
        monkeypatch.setattr(sheets, "contact_sheet", lambda tiles, *_: tiles)
        return sheets.search_sheet(*arguments)

    return drawn


def test_coarse_tiles_show_the_match_that_detail_and_contrast_hide(tiles):
    torch.manual_seed(0)
    reference = torch.rand(4, 4).repeat_interleave(64, 0).repeat_interleave(64, 1).repeat(3, 1, 1)
    grain = 0.3 * (-1) ** torch.arange(32)
    alike = 0.5 + 0.1 * reference[:, ::8, ::8] + grain
    layouts = [alike, 1 - alike, torch.full_like(alike, 0.3)]
    labels, pictures = zip(*tiles(reference, [(7, 0.3), (8, 0.2), (9, 0.1)], layouts), strict=True)
    assert labels[2::2] == ("seed 7: score 0.30", "seed 8: score 0.20", "seed 9: score 0.10")
    assert labels[3:6:2] == ("match at 4x4: 1.00", "match at 4x4: -1.00")
    torch.testing.assert_close(pictures[3], pictures[1], atol=1e-3, rtol=0)
    assert (pictures[7] - 0.5).abs().max() < 1e-3, "a flat layout stays flat"


@pytest.mark.parametrize(("size", "grid"), [((32, 48), "5x3"), ((64, 16), "2x8"), ((1, 1), "4x4")])
def test_the_coarse_grid_follows_the_layouts_aspect(tiles, size, grid):
    drawn = tiles(torch.rand(3, 50, 70), [(0, 0.5)], torch.rand(1, 1, *size))
    assert drawn[1][0].endswith(grid)


def test_many_seeds_get_smaller_tiles():
    best = [(seed, 0.5) for seed in range(200)]
    sheet = sheets.search_sheet(torch.rand(3, 2, 64), best, torch.rand(200, 3, 2, 64))
    assert sheet.shape[2] < 4500


def test_a_legend_is_drawn_whole_below_the_tiles():
    tiles = [("one", torch.rand(3, 8, 8))]
    plain = sheets.contact_sheet(tiles, 1)
    sheet = sheets.contact_sheet(tiles, 1, legend=["far wider than the only tile " * 3])
    height, width = plain.shape[1:]
    assert torch.equal(sheet[:, :height, :width], plain)
    assert sheet[:, height:, 2 * width :].min() < 0.6 and sheet[:, :, -2:].min() == 1
