import numpy as np
import pytest

import patchpca

da = pytest.importorskip("dask.array")

NOISY = np.random.default_rng(0).normal(100, 10, (6, 40, 48, 3))


@pytest.mark.parametrize("options", [{}, {"z_axis": 0}, {"sigma": 10, "z_axis": 0}])
def test_a_slice_is_read_again_and_not_held(options):
    reads = []

    def read(chunk, block_id):
        reads.append(block_id)
        return chunk

    source = da.from_array(NOISY, (3, -1, -1, -1)).map_blocks(read, meta=NOISY[:0])
    lazy = patchpca.denoise(source[:, 2:][..., None][..., 0], channel_axis=-1, **options)
    result = lazy.compute(scheduler="synchronous")
    assert len(reads) == 4 and set(reads[:2]) == set(reads[2:])
    wanted = patchpca.denoise(NOISY[:, 2:], channel_axis=-1, **options)
    np.testing.assert_allclose(result, wanted, atol=1e-2)
