"""Simulated pairs of a picture as it was recorded and as it should be after denoising.

The pairs hold every kind of noise that the estimator should find, and everything that it should
leave alone: clean and finely textured pictures, random fields, patterns, print, stars and outliers.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from patchpca.training import drawn, film, pairs
from patchpca.training.camera import bayer_masks, photograph
from patchpca.training.filters import (
    band_limited,
    blurred,
    eight_bits,
    luma,
    pink_field,
    resized,
    smooth_field,
    through_jpeg,
)
from patchpca.training.pairs import Pair
from patchpca.training.random_source import RandomSource
from patchpca.training.scenes import DRAWN_SIDE, GRAPHICS, SCIENCE, TEXTURES, Scenes

_MARGIN = 4  # the camera's filters wrap around the edges
_INSIDE = (..., slice(_MARGIN, -_MARGIN), slice(_MARGIN, -_MARGIN))


class Simulator:
    """Draws pairs of one channel or three. Each kind of noise is a method, listed in `KINDS`."""

    def __init__(self, scenes: Scenes, channels: int, rng: RandomSource) -> None:
        self.scenes, self.channels, self.rng = scenes, channels, rng

    def draw(self, side: int, kind: str) -> Pair:
        rng = self.rng
        make: Callable[[int], Pair] = getattr(self, kind)
        pair = make(side)
        if _looks_like_signal(pair, kind):
            pair = Pair(pair.noisy, pair.noisy)
        if pair.clipped and rng.happens(0.07):
            pair = pairs.overdriven(rng, pair)
        if rng.happens(0.02 if kind == "camera" else 0.09):
            pair = pairs.with_outliers(rng, pair)
        if self.channels > 1 and rng.happens(0.45 if kind in ("toned", "confocal") else 0.01):
            pair = pairs.with_empty_channels(rng, pair)
        return pairs.with_constant_region(rng, pair) if rng.happens(0.06) else pair

    def clean(self, side: int) -> Pair:
        rng = self.rng
        if rng.happens(0.08):
            picture = self._own(self._photo(side, noisy=False)[0])
        elif rng.happens(0.22 if self.channels == 1 else 0.06):
            picture = self._own(drawn.random_field(rng, side))
            picture = eight_bits(picture) if rng.happens(0.3) else picture
            return Pair(picture, picture)
        elif rng.happens(0.33):
            picture = self._own(self.scenes.texture(rng, side))
        else:
            picture = self._scene(side, natural=0.45)
        if rng.happens(0.25):
            picture = through_jpeg(picture, 100 - rng.below(30), rng.below(3))
        picture = eight_bits(picture) if rng.happens(0.8) else picture
        return Pair(picture, picture)

    def icon(self, side: int) -> Pair:
        """Busy pixel art, which at a small size has few blocks to tell it from sparse counts."""
        picture = self._own(drawn.pixel_art(self.rng, round(self.rng.log_uniform(16, side / 2))))
        return Pair(picture, picture)

    def white(self, side: int) -> Pair:
        clean = self._scene(side)
        return self._recorded(clean + self._levels() * self.rng.randn(*clean.shape), clean)

    def plain(self, side: int) -> Pair:
        """White noise or counts, most of them cut so small that icons and turf resemble them."""
        rng = self.rng
        clean = luma(self.scenes.photo(rng, side, rng.log_uniform(0.4, 1.5), 1.5)) + 1e-3
        clean = clean.mean().lerp(clean, rng.pick({0: 1, rng.uniform(0, 1): 1.5, 1: 3}))
        if rng.happens(0.7):
            return Pair(clean + rng.log_uniform(0.025, 0.15) * rng.randn(*clean.shape), clean)
        scale = rng.log_uniform(0.3, 60) / clean.mean()
        return Pair(self._detected(clean * scale, 0) / scale, clean)

    def uneven(self, side: int) -> Pair:
        """Noise whose level drifts across the picture, as the grain of sand does out of focus."""
        rng, (noisy, clean, _) = self.rng, self.white(side)
        level = (rng.uniform(0.1, 0.4) * smooth_field(rng, side, 1 + rng.below(2))).exp()
        return Pair(clean.lerp(noisy, level), clean)

    def spots(self, side: int) -> Pair:
        """Counts from beads, stars or puncta, on a ground that is exactly black."""
        rng = self.rng
        points = rng.rand(1, side, side) < rng.log_uniform(4e-4, 6e-3)
        flux = points * (rng.uniform(0, 0.6) * rng.randn(1, side, side)).exp()
        light, peak = blurred(flux, rng.log_uniform(1, 4)), rng.log_uniform(2, 400)
        light /= light.max() + 1e-9
        return Pair(3 * self._detected(light * peak, 0) / peak, 3 * light)

    def faint(self, side: int) -> Pair:
        """Noise that is lost in detail, where guessing too high does the most harm."""
        rng, scenes = self.rng, self.scenes
        is_photo = self.channels > 1 and rng.happens(0.55)
        clean = self._own((scenes.natural if is_photo else scenes.texture)(rng, side))
        noise = rng.log_uniform(0.7, 7) / 255 * rng.randn(*clean.shape)
        return self._recorded(clean + noise, clean)

    def jagged(self, side: int) -> Pair:
        """A texture that was reduced by dropping pixels. Its finest detail is as white as noise."""
        rng, scenes = self.rng, self.scenes
        size = min(round(side * rng.uniform(1.2, 2.2)), DRAWN_SIDE)
        large = scenes.photo(rng, size, detail=4) if rng.happens(0.5) else scenes.texture(rng, size)
        clean = resized(luma(large), side, side, "nearest")
        detail = blurred((clean - blurred(clean, 1.5)).abs(), rng.log_uniform(3, 20))
        clean += rng.uniform(0, 0.45) * detail * rng.randn(*clean.shape)
        noise = rng.log_uniform(0.7, 4) / 255 * rng.randn(*clean.shape)
        return self._recorded(clean + noise, clean)

    def turf(self, side: int) -> Pair:
        """Pixel-sized blades, which differ from a camera's noise only in their coarser detail."""
        rng = self.rng
        patchiness, shading = rng.rand(2) ** 2  # often next to none, so that evenness is no clue
        blades = blurred(pink_field(rng, side, rng.uniform(0, 0.3)), rng.uniform(0.42, 0.7))
        blades *= (0.15 * patchiness * pink_field(rng, side, rng.uniform(0.8, 2))).exp()
        light = (1 + rng.log_uniform(0.12, 0.55) * blades / blades.std()).clamp_min(0.08)
        ground = rng.uniform(0.05, 0.4) * (0.3 * shading * smooth_field(rng, side, 3)).exp()
        lines = smooth_field(rng, side, 2).abs() < rng.uniform(-0.3, 0.3)
        clean = ((light * ground).lerp(light**0.5 * 0.7, lines.float()) ** (1 / 2.2)).clamp_max(1)
        noise = rng.log_uniform(0.3, 3) / 255 * rng.randn(*clean.shape)
        return self._recorded(clean + noise, clean)

    def sand(self, side: int) -> Pair:
        """Pixel-sized grains, which differ from noise in that some of them are far darker."""
        rng = self.rng
        dark = (rng.rand(1, side, side) < rng.log_uniform(0.004, 0.15)) * rng.rand(1, side, side)
        dark = blurred(dark.square(), rng.uniform(0.3, 0.9))
        grains = pink_field(rng, side, rng.uniform(0, 0.3))
        grains = blurred(grains - rng.uniform(0.3, 1) * dark / dark.std(), rng.uniform(0.4, 0.6))
        focus = (rng.uniform(0.1, 0.35) * smooth_field(rng, side, 1 + rng.below(3))).exp()
        ripples = rng.uniform(0, 0.08) * pink_field(rng, side, rng.uniform(1.2, 2))
        light = (ripples + rng.log_uniform(0.04, 0.2) * focus * grains / grains.std()).exp()
        things = (30 * (smooth_field(rng, side, 5) - rng.uniform(1, 3))).sigmoid()
        clean = (rng.uniform(0.3, 0.7) * light).lerp(luma(self.scenes.texture(rng, side)), things)
        noise = rng.log_uniform(0.2, 2) / 255 * rng.randn(*clean.shape)
        return self._recorded(clean + noise, clean)

    def lawn(self, side: int) -> Pair:
        """Turf in colour, as a camera develops it. Its hue varies less than that of noise."""
        rng, wide = self.rng, side + 2 * _MARGIN
        slope, stretch = rng.uniform(0, 0.5), rng.log_uniform(1, 2)
        fields = torch.cat([pink_field(rng, wide, slope, stretch) for _ in range(4)])
        fields = blurred(fields, rng.uniform(0.3, 0.7))
        blades = (fields[0] + rng.uniform(0.1, 0.6) * fields[1:]) / fields.std()
        shading = 0.4 * rng.randn(3, 1, 1) + rng.uniform(0, 0.1) * smooth_field(rng, wide, 4)
        scene = rng.uniform(0.15, 0.5) * (shading + rng.log_uniform(0.07, 0.35) * blades).exp()
        beside = (30 * (smooth_field(rng, wide, 2) - rng.uniform(0, 2))).sigmoid()
        scene = scene.lerp(self.scenes.texture(rng, wide), beside).clamp(0, 1)
        photo = photograph(rng, scene, False, True)[0][_INSIDE]
        noise = rng.happens(0.5) * rng.log_uniform(1.5, 10) / 255 * rng.randn(*photo.shape)
        return Pair(photo + noise, photo)

    def patterned(self, side: int) -> Pair:
        """Noise under fringes or a weave, which leave most of its frequencies in plain view."""
        clean = luma(self.scenes.patterned(self.rng, side))
        noise = self.rng.log_uniform(2, 30) / 255 * self.rng.randn(*clean.shape)
        return self._recorded(clean + noise, clean)

    def photon(self, side: int, haze: float = 0, mosaic_share: float = 0.25) -> Pair:
        """`haze` is light that is added everywhere, as a multiple of the scene's mean."""
        rng = self.rng
        clean = self._scene(side, natural=0.8, science=0.55).clamp_min(0)
        clean = clean ** rng.pick({1: 2, 2.2: 1})
        clean = (clean + haze * clean.mean()).clamp_min(0) + 1e-4
        scale = rng.pick({rng.log_uniform(0.02, 2): 1, rng.log_uniform(1, 400): 2})
        scale = scale / float(clean.mean())
        counts = self._detected(clean * scale, rng.happens(0.35) * rng.uniform(0.2, 0.7) ** 2)
        if rng.happens(0.4):
            counts += rng.log_uniform(0.1, 4) * rng.randn(*clean.shape)
        if rng.happens(0.3):  # a slow amplifier smears each line, and resampling both ways
            across = rng.uniform(0.35, 1.1)
            down = across * rng.pick({0: 1, 1: 3})
            counts, clean = blurred(counts, down, across), blurred(clean, down, across)
        elif rng.happens(mosaic_share):  # one colour of a mosaic sensor, with the gaps interpolated
            mask = bayer_masks(rng, side, side)[rng.below(3)]
            radius = rng.uniform(0.55, 1)
            counts, clean = (
                blurred(x * mask, radius) / blurred(mask[None], radius) for x in (counts, clean)
            )
        noisy = counts / scale
        if self.channels == 1 and rng.happens(0.3):
            top = float(noisy.flatten()[::7].quantile(0.9995)) * rng.log_uniform(0.8, 3) + 1e-4
            return Pair(eight_bits(noisy / top), (clean / top).clamp_max(1))
        return Pair(noisy, clean)

    def wide_field(self, side: int) -> Pair:
        """A camera on a microscope, where light that is out of focus leaves little contrast.

        Interpolating its mosaic cuts the spectrum off sharply, where that of a texture fades. Green
        lies on a diagonal grid. Red and blue borrow its detail, and add coarse noise of their own.
        """
        rng = self.rng
        both = torch.cat(self.photon(side, rng.log_uniform(0.2, 3), 0)[:2])
        norm, widest = rng.pick({(1, 0.58): 3, (2, 0.47): 2, (math.inf, 0.42): 1})
        cut = band_limited(both, widest * rng.uniform(0.6, 1), norm, rng.uniform(0, 0.7))
        noisy, clean = cut.lerp(both, rng.uniform(0, 0.2)).split(1)
        coarse = blurred(noisy - clean, rng.log_uniform(1, 3))
        return Pair(noisy + rng.happens(2 / 3) * rng.uniform(0, 1.2) * coarse, clean)

    def confocal(self, side: int) -> Pair:
        """A pinhole leaves the ground black, and a photomultiplier's pulses have any height."""
        rng = self.rng
        if rng.happens(0.35):
            return self.photon(side, -rng.uniform(0, 0.8), 0)
        light = self._scene(side, natural=0.8, science=0.6).clamp_min(0) ** rng.uniform(1, 2.2)
        light = (light - rng.uniform(0, 0.8) * light.mean()).clamp_min(0) + 1e-4
        light *= rng.log_uniform(0.15, 10) / light.mean()
        pulses = self._detected(light, rng.uniform(0.2, 1))
        pulses += rng.log_uniform(0.01, 0.3) * rng.randn(*light.shape)
        top = float(pulses.flatten()[::7].quantile(0.9995)) * rng.log_uniform(0.8, 3)
        return self._recorded(pulses / top + 0.015, light / top + 0.015)

    def correlated(self, side: int) -> Pair:
        rng, clean = self.rng, self._scene(side, natural=0.85, science=0.2)
        noise = rng.randn(*clean.shape)
        kind = rng.pick({"blurred": 3, "enlarged": 3, "pink": 1, "blotches": self.channels - 1})
        if kind == "enlarged":  # the picture is as soft as its noise
            zoom, mode = rng.log_uniform(1.1, 4), rng.pick({"bicubic": 2, "bilinear": 1})
            small = round(side / zoom)
            clean, noise = (resized(x[:, :small, :small], side, side, mode) for x in (clean, noise))
            if rng.happens(0.3):  # by a sharper filter
                noise = band_limited(
                    rng.randn(*clean.shape), 0.5 / zoom, math.inf, rng.uniform(0, 0.6)
                )
        elif kind == "blurred":
            radius = rng.log_uniform(0.35, 1.5)
            noise = blurred(noise, radius, radius * rng.pick({1: 3, rng.uniform(0.5, 1): 1}))
            clean = blurred(clean, radius * rng.pick({0: 1, rng.uniform(0.5, 1.5): 2}))
        elif kind == "pink":
            slope = rng.uniform(0.1, 0.6)
            noise = torch.cat([pink_field(rng, side, slope) for _ in clean])
        else:
            coarse = blurred(rng.randn(*clean.shape), rng.log_uniform(1, 5))
            noise += (coarse - luma(coarse)) / coarse.std() * rng.log_uniform(0.3, 2)
        if self.channels > 1 and rng.happens(0.2):
            noise = torch.lerp(noise, luma(noise), rng.uniform(0.2, 0.6))
        noise = noise / noise.std() + rng.uniform(0, 0.3) ** 2 * rng.randn(*clean.shape)
        return self._recorded(clean + 0.6 * self._levels() * noise, clean)

    def scan_lines(self, side: int) -> Pair:
        rng, clean = self.rng, self._scene(side, natural=0.85, science=0.25)
        lines = rng.randn(rng.pick({1: 1, self.channels: 1}), side, 1)
        if rng.happens(0.4):  # the offset drifts along each line
            lines = blurred(rng.randn(len(lines), side, side), 0, rng.log_uniform(2, 30))
        noise = rng.randn(*clean.shape) + lines / lines.std() * rng.log_uniform(0.15, 2)
        noise = noise / noise.std()
        noise = noise.mT if rng.happens(0.4) else noise
        return self._recorded(clean + 0.6 * self._levels() * noise, clean)

    def speckle(self, side: int) -> Pair:
        """Noise that multiplies the light, as in radar and in renders, or the logarithm of that."""
        rng = self.rng
        clean = self._scene(side, natural=0.85).clamp(0.02, 1) ** rng.pick({1: 1, 2.2: 1})
        if rng.happens(0.4):
            clean = clean * (rng.uniform(0, 1) * smooth_field(rng, side, 3)).exp()
        shape = rng.pick({1: 1, self.channels: 1}), side, side
        if rng.happens(0.5):
            factor = (rng.log_uniform(0.04, 0.8) * rng.randn(*shape)).exp()
        else:  # a mean of several looks, as an intensity or an amplitude
            looks = rng.numpy.gamma(rng.pick({1: 1, rng.log_uniform(1, 30): 3}), size=shape)
            factor = torch.from_numpy(looks).float() ** rng.pick({1: 2, 0.5: 1})
        is_linear = rng.happens(0.65)
        if is_linear and rng.happens(0.35):  # in a logarithm, coarse speckle looks just like turf
            factor = blurred(factor, rng.uniform(0.4, 1))
        noisy = clean * factor / factor.mean()
        if is_linear:
            return Pair(noisy / clean.max(), clean / clean.max())
        noisy, clean = ((x + 0.1 * clean.min()).log() / 5 for x in (noisy, clean))
        return Pair(noisy, clean + (noisy - clean).mean())

    def magnitude(self, side: int) -> Pair:
        """An MRI slice: the size of a complex picture whose spectrum was filled out with zeros."""
        rng, zoom = self.rng, self.rng.pick({1: 1, 2: 1.5, self.rng.uniform(1.2, 3): 2})
        tissue = self._own(self.scenes.photo(rng, side, zoom))
        if rng.happens(0.4):
            folds = blurred(rng.randn(1, side, side), zoom * rng.log_uniform(0.7, 5)) > 0
            tissue = 0.8 - rng.uniform(0.15, 0.5) * blurred(
                folds.float(), zoom * rng.uniform(0.3, 1)
            )
        body = blurred((smooth_field(rng, side, 2) > rng.uniform(-1.5, 0.3)).float(), zoom / 2)
        parts = torch.cat([(tissue + 0.1) * body, rng.randn(2, side, side)])
        norm, taper = rng.pick({2: 3, math.inf: 7}), rng.pick({0: 1, rng.uniform(0, 0.9): 1})
        signal, real, imaginary = band_limited(parts, 0.5 / zoom, norm, taper)[:, None]
        level = rng.log_uniform(0.012, 0.15)
        scale = level / real.std()
        # Close to the mean of the Rician distribution, which denoising keeps.
        floor = level**2 * (1 + (math.pi / 2 - 1) / (1 + (signal / level) ** 2 / 2) ** 2)
        return Pair((signal + scale * real).hypot(scale * imaginary), (signal**2 + floor).sqrt())

    def film(self, side: int) -> Pair:
        rng = self.rng
        scene = self.scenes.photo(rng, side, rng.log_uniform(1.2, 6), rng.uniform(0, 1))
        if rng.happens(0.2):
            scene = blurred(self.scenes.landscape(rng, scene), rng.uniform(1, 2))
        return Pair(*film.scan(rng, self._own(scene)), True)

    def jpeg(self, side: int) -> Pair:
        rng, clean = self.rng, self._scene(side, natural=0.85).clamp(0, 1)
        noise = 0.6 * self._levels() * rng.randn(*clean.shape) * rng.happens(0.85)
        quality = round(100 - rng.log_uniform(3, 60))
        return Pair(through_jpeg(clean + noise, quality, rng.below(3)), clean, True)

    def camera(self, side: int) -> Pair:
        noisy, clean = self._photo(side, noisy=True)
        if self.rng.happens(0.1):  # reduced for a screen
            smaller = round(side * self.rng.uniform(0.5, 0.9))
            noisy, clean = (resized(x, smaller, smaller).clamp(0, 1) for x in (noisy, clean))
        return Pair(eight_bits(self._own(noisy)), self._own(clean), True)

    def wall(self, side: int) -> Pair:
        """A camera's noise with next to no picture under it. Its colour tells it from a lawn."""
        rng = self.rng
        scene = self.scenes.photo(rng, side + 2 * _MARGIN, 3)
        scene = scene.mean((1, 2), keepdim=True).lerp(scene, rng.log_uniform(0.005, 0.2))
        noisy, clean = photograph(rng, scene, True, False)
        return Pair(noisy[_INSIDE], clean[_INSIDE], True)

    def mosaic(self, side: int) -> Pair:
        """A sensor's raw frame, whose colour pattern is not noise."""
        rng = self.rng
        colours = self.scenes.natural(rng, side) ** rng.uniform(1, 2.2)
        masks = bayer_masks(rng, side, side) * (0.35 + 0.65 * rng.rand(3, 1, 1))
        clean = (colours * masks).sum(0, keepdim=True)
        growth = torch.lerp(clean.mean(), clean, rng.pick({0: 1, 0.9: 1})) / clean.mean()
        level = rng.log_uniform(0.002, 0.06) * rng.happens(0.9)
        return Pair(clean + level * growth.sqrt() * rng.randn(*clean.shape), clean)

    def toned(self, side: int) -> Pair:
        """A grey picture in colour, such as a sepia print or one stain shown in green."""
        kind = self.rng.pick({"white": 1, "photon": 2, "clean": 1})
        noisy, clean, _ = Simulator(self.scenes, 1, self.rng).draw(side, kind)
        tint = self.rng.rand(3, 1, 1) ** self.rng.log_uniform(0.1, 2)
        return self._recorded(noisy * tint, clean * tint)

    def _own(self, picture: Tensor) -> Tensor:
        return luma(picture) if self.channels == 1 else picture

    def _scene(self, side: int, natural: float = 0.65, science: float = 0) -> Tensor:
        rng, scenes = self.rng, self.scenes
        if rng.happens(science):
            picture = scenes.generated(rng, side, SCIENCE)
            return picture[: self.channels]
        if rng.happens(0.12):
            return self._own(scenes.photo(rng, side, rng.uniform(1.5, 4), detail=0.3))
        picture = scenes.any(rng, side, natural)
        if rng.happens(0.05):
            picture = scenes.landscape(rng, picture)
        elif rng.happens(0.15):  # a whole photo has more variety than a part of one
            region = (30 * smooth_field(rng, side, 2)).sigmoid()
            picture = torch.lerp(picture, scenes.natural(rng, side), region)
        return self._own(picture)

    def _photo(self, side: int, noisy: bool) -> tuple[Tensor, Tensor]:
        """Frames at their full size are much softer than the photos that they are made from."""
        rng, wide = self.rng, side + 2 * _MARGIN
        finishes = rng.happens(0.55)
        zoom = rng.log_uniform(1.02, 4 if finishes else 6)
        if rng.happens(0.82):
            scene = self.scenes.photo(rng, wide, zoom, rng.uniform(0, 1.4))
        else:
            kinds = rng.pick({0: 3, 1: 1})
            small = self.scenes.generated(rng, round(wide / zoom), (GRAPHICS, TEXTURES)[kinds])
            scene = 0.08 + rng.uniform(0.5, 0.9) * blurred(resized(small, wide, wide), 0.7)
        if rng.happens(0.12):
            scene = self.scenes.landscape(rng, scene)
        if rng.happens(0.3):
            scene = luma(scene) + (scene - luma(scene)).roll(rng.below(3), 0) * 1.5
        photo, clean = photograph(rng, scene.clamp(0, 1), noisy, finishes)
        return photo[_INSIDE], clean[_INSIDE]

    def _detected(self, light: Tensor, spread: float) -> Tensor:
        """Photons as pulses, whose heights have a mean of 1 and a variance of `spread`."""
        counts = self.rng.numpy.poisson(light.numpy())
        pulses = self.rng.numpy.gamma(counts / spread, spread) if spread else counts
        return torch.from_numpy(pulses).float()

    def _levels(self) -> Tensor:
        rng = self.rng
        level = rng.pick({rng.log_uniform(1, 8): 1, rng.log_uniform(5, 80): 2.5}) / 255
        spread = rng.pick({0: 3, rng.uniform(0, 0.7): 1})
        return level * (spread * rng.randn(self.channels, 1, 1)).exp()

    def _recorded(self, noisy: Tensor, clean: Tensor) -> Pair:
        if self.rng.happens(0.55):
            return Pair(noisy, clean)
        return Pair(eight_bits(noisy), clean.clamp(0, 1), True)


def _looks_like_signal(pair: Pair, kind: str) -> bool:
    """With little picture under it, smooth grey noise is a random field, and grain is a texture.

    No estimate can tell them apart, so these have to stay.
    """
    noise = pair.noisy - pair.clean
    picture, variance = (_variance(one, (1, 2)) for one in (pair.clean, noise))
    if len(noise) > 1:
        is_grain = kind in ("film", "speckle") and _variance(noise, (0,)) < variance / 6
        return is_grain and picture < 1.5 * variance
    roughest = max(_variance(noise.diff(dim=dim), (1, 2)) for dim in (1, 2))
    return picture < 0.15 * variance and roughest < 0.6 * variance


def _variance(x: Tensor, dims: tuple[int, ...]) -> float:
    """The mean over the other axes. torch's `var` would take a tenth of the simulator's time."""
    return float((x - x.mean(dims, keepdim=True)).square().mean())


# How often each kind is drawn, in grey and in colour.
KINDS = {
    "clean": (25, 23),
    "icon": (5, 4),
    "white": (23, 20),
    "plain": (18, 0),
    "uneven": (6, 0),
    "spots": (8, 0),
    "faint": (19, 18),
    "jagged": (20, 0),
    "turf": (23, 0),
    "sand": (8, 0),
    "lawn": (0, 9),
    "patterned": (10, 0),
    "photon": (26, 9),
    "wide_field": (27, 0),
    "confocal": (14, 6),
    "correlated": (10, 6),
    "scan_lines": (10, 3),
    "speckle": (6, 3),
    "magnitude": (9, 0),
    "film": (7, 7),
    "jpeg": (4, 6),
    "camera": (9, 80),
    "wall": (0, 5),
    "mosaic": (10, 0),
    "toned": (0, 6),
}
