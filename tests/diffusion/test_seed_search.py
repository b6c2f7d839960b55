import tracemalloc

import numpy as np
import pytest
import torch

from patchpca import diffusion


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 3, 3), (4, 5, 7)])
def test_noise_is_torchs_for_each_seed(shape):
    seeds = [0, 7, 2**40]
    expected = [torch.randn(shape, generator=torch.Generator().manual_seed(s)) for s in seeds]
    assert torch.equal(diffusion.noise(np.array(seeds), shape), torch.stack(expected))
    assert torch.equal(diffusion.noise(7, (1, *shape))[0], expected[1])


def test_noise_is_what_diffusers_draws(diffusers):
    generators = [torch.Generator().manual_seed(seed) for seed in range(3)]
    drawn = diffusers.utils.torch_utils.randn_tensor((3, 4, 8, 8), generators)
    assert torch.equal(diffusion.noise(range(3), (4, 8, 8)), drawn)


@pytest.mark.parametrize(("name", "axes"), [("rgb", (1, 2, 3)), ("sd_prior", (2, 3))])
def test_scores_are_the_correlations_of_previews(request, name, axes):
    prior = request.getfixturevalue(name)
    shape = (prior.channels, 40, 56)
    reference = diffusion.preview(diffusion.noise(1000, shape), prior) + 0.3
    layouts = diffusion.preview(diffusion.noise(range(100), shape), prior)
    centred = ((x - x.mean(axes, keepdim=True)).flatten(1) for x in (layouts, reference))
    expected = torch.cosine_similarity(*centred).topk(5)
    seeds, scores = zip(*diffusion.search(reference, prior, range(100), shape, 5), strict=True)
    assert list(seeds) == expected.indices.tolist()
    assert scores == pytest.approx(expected.values.tolist(), abs=1e-3)


def test_an_enlarged_sample_finds_its_seed(rgb):
    picture = diffusion.sample(rgb, diffusion.noise(123, (3, 32, 32)))
    enlarged = torch.nn.functional.interpolate(picture, scale_factor=3)
    wide = torch.nn.functional.pad(enlarged, (20, 20))
    best = diffusion.search(wide, rgb, iter(range(500)), (3, 32, 32), top=2)
    assert best[0][0] == 123
    assert best[0][1] > 0.9 > best[1][1]


def test_memory_does_not_grow_with_the_seeds(small_rgb):
    reference, peaks = diffusion.noise(0, (3, 16, 16)), []
    for count in (1000, 10_000):
        tracemalloc.start()
        diffusion.search(reference, small_rgb, range(count), (3, 16, 16))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reference": torch.ones(3, 8, 8)}, "no layout"),
        ({"reference": torch.eye(8).repeat(2, 3, 1, 1)}, "one reference, not 2"),
        ({"shape": (4, 8, 8)}, "prior has 3 channels and the noise has 4"),
        ({"shape": (8, 8)}, "shape must be"),
        ({"seeds": [-1]}, "a seed must be"),
        ({"top": 0}, "top must be"),
    ],
)
def test_bad_input_is_named(small_rgb, change, message):
    arguments = {"reference": torch.eye(8).repeat(3, 1, 1), "seeds": [0], "shape": (3, 8, 8)}
    with pytest.raises(ValueError, match=message):
        diffusion.search(prior=small_rgb, **arguments | change)


def test_a_seed_may_be_an_element_of_a_tensor():
    seeds = torch.tensor([5, 3])
    assert torch.equal(diffusion.noise(seeds[1], (1, 4, 4)), diffusion.noise(seeds, (1, 4, 4))[1:])
