"""What volumes and video share: layers in a row, each with its noise and a link to the one before.

They are read in fixed groups, so that an array, its chunks and a stream all get the same answer.
"""

import numpy as np

from patchpca.arrays.method import LAYER_FIELDS, Group, Method
from patchpca.stacks import layer_noise, links, samples

_LINK_SAMPLE = 256  # blocks of one channel, from which half as many are enough


class LinkedLayers(Method):
    fields = LAYER_FIELDS + links.LINK_FIELDS
    group_size = 16
    leaders = 1

    def analyse(self, group: Group) -> np.ndarray:
        """The first of the samples are `samples.mosaics_of` the layers."""
        lead = min(group.leaders, 1)
        blocks = samples.blocks_of(group.samples[0].at(slice(group.leaders - lead, None)))
        known = samples.without_mask(blocks)
        is_masked = known is not blocks
        if group.given is None:
            noises = layer_noise.noises_of(
                known[lead:], blocks[lead:] if is_masked else None, group.size
            )
            noises = self.checked(noises, group)
        else:
            noises = layer_noise.suited(group.given, blocks[lead:])
        if known.shape[1] * known.shape[2] > _LINK_SAMPLE:  # colour says as much in fewer blocks
            known = known[:, ::2]
        each = np.concatenate([noises[:lead], noises])
        if not group.has_map:
            samples.fill_outliers(known, each)
        found = links.links_of(known, each, group.has_map)[lead:]
        layers = np.zeros(len(noises), self.fields)
        layers[list(found.dtype.fields or ())], layers["noise"], layers["masked"] = (
            found,
            noises,
            is_masked,
        )
        layers["grey"] = [noise.is_grey for noise in noises]
        return layers

    def checked(self, noises: np.ndarray, group: Group) -> np.ndarray:
        """The estimated `noises`, corrected by whatever else the method knows."""
        return noises
