"""Slabs keep to their budget, at any size."""

import random

from anyattn._backends.hopper.slabs import CELL_BYTES, Extent, carried_bytes


def test_a_slab_fits_its_budget_and_the_call():
    draw = random.Random(0)
    for _ in range(2000):
        slots, blocks = (int(2 ** draw.uniform(0, 14)) for _ in range(2))
        heads, group = draw.choice((1, 2, 7, 64)), draw.choice((1, 3, 8, 128))
        reach, dim = draw.randint(1, blocks), draw.choice((136, 256, 384, 512))
        extent = Extent(draw.choice((1, 9)), slots, blocks, reach, draw.randint(1, reach), heads, group, dim, dim)
        budget = int(2 ** draw.uniform(22, 32))
        slab, least = extent.slab(budget), extent.slab(0)
        assert least[:3] == (1, 1, 1)
        assert slab.size <= max(budget, least.size), extent
        assert 1 <= slab.kv_heads <= heads and 1 <= slab.tiles <= min(slots, 32) and 1 <= slab.width <= extent.width
        strips = slab.kv_heads * group * slab.tiles
        assert slab.size == 2 * strips * slab.width * CELL_BYTES + strips * carried_bytes(extent.dim)


def test_running_sums_cover_whole_panels_of_each_part():
    assert [carried_bytes(dim) // (4 * 128) for dim in (136, 256, 264, 384, 392, 512)] == [192, 256, 384, 384, 512, 512]
