"""Launch plans, for GPUs that need not be here."""

import math

import numpy as np
import pytest
from support.devices import DEVICES, small_device

from jax_norm import _native
from jax_norm._cost.estimates import fits_a_block

pytestmark = pytest.mark.once

Mode = _native.slab.Mode


def plan_for(shape, device="H100", mode=Mode.FUSED, size=2, kept=1, late=0, group=1):
    """Returns the vectors too. `kept` and `late` count input arrays."""
    vectors = _native.slab.choose_vectorization(_native.slab.Shape(*shape), size, aligned=True)
    slot = max(4, vectors.vector_size * size)
    moved = kept * slot, late * slot, vectors.vector_size * size
    counts_values = shape[3] > 1 and shape[3] % vectors.vector_size != 0
    problem = _native.slab.Problem(
        vectors.shape,
        vectors.vector_size,
        size,
        *moved,
        late > 0,
        group,
        vectors.copies,
        counts_values,
    )
    return _native.slab.make_plan(problem, _native.Device(*DEVICES[device]), mode), vectors


def random_shape(rng):
    while True:
        sizes = [int(2 ** rng.uniform(0, top)) for top in (8, 26, 18, 20)]
        sizes[0], sizes[3] = rng.choice([1, sizes[0]]), rng.choice([1, sizes[3], 8 * sizes[3]])
        sizes[2] *= rng.choice([1, 8])
        if math.prod(map(int, sizes)) < 2**35:
            return tuple(map(int, sizes))


@pytest.mark.parametrize("mode", list(Mode))
@pytest.mark.parametrize("device", DEVICES)
def test_plans_cover_the_array_and_fit_the_device(device, mode):
    multiprocessors, shared_bytes, *_ = DEVICES[device]
    rng = np.random.default_rng(0)
    for _ in range(200):
        samples, outer, channels, inner = shape = random_shape(rng)
        kept, late = [(1, 0), (1, 1), (2, 0), (3, 0)][rng.integers(4)]
        size = int(rng.choice([2, 4]))
        plan, vectors = plan_for(shape, device, mode, size, kept, late)
        vector_size, copies = vectors.vector_size, vectors.copies
        if plan is None:  # The split kernels then serve.
            assert copies > 1 and mode == Mode.FUSED, shape
            continue
        assert outer % copies == 0 and (copies == 1 or plan.rounds == 1), shape
        outer, channels, posts = (
            outer // copies,
            channels * copies,
            plan.blocks_per_slab > 1 or copies > 1,
        )

        slabs = samples * math.ceil(channels / plan.slab_channels)
        assert (
            plan.slabs_per_round * (plan.rounds - 1) < slabs <= plan.slabs_per_round * plan.rounds
        ), shape
        rows = plan.blocks_per_slab * plan.warps * (32 // plan.lanes)
        # The planes start at every phase that any has, and the longest decides.
        plane_vectors = max(
            math.ceil((i * inner % vector_size + inner) / vector_size) for i in range(vector_size)
        )
        positions = outer * plane_vectors if inner > 1 else outer
        assert rows * (plan.tiles - 1) < positions <= rows * plan.tiles, shape

        assert plan.shared_bytes <= shared_bytes and plan.blocks < 2**31, shape
        assert plan.cooperative == (mode == Mode.FUSED and posts), shape
        has_full_vectors = vector_size * size == 16 and (inner == 1 or inner % vector_size == 0)
        assert plan.short_lived <= (mode == Mode.APPLY and has_full_vectors), shape
        if plan.cooperative:
            assert plan.blocks <= multiprocessors, shape
        if posts and mode != Mode.APPLY:
            lines = math.ceil(plan.blocks_per_slab / (32 // plan.lanes))
            boxes = plan.slabs_per_round * plan.slab_channels // plan.lanes
            boxes *= (
                2 if inner > 1 and inner % vector_size else 1
            )  # Partials with pads post a count too.
            assert 2 * boxes * lines * 32 * 8 <= _native.SLAB_WORKSPACE_BYTES, shape


@pytest.mark.parametrize("device", ["A100", "H100", "B200"])
@pytest.mark.parametrize(
    "shape", [(1, 10**6, 8, 1), (1, 50_000, 384, 1), (1, 4, 3, 2**20)], ids=str
)
def test_large_arrays_fill_the_device(device, shape):
    assert plan_for(shape, device)[0].blocks >= 0.85 * DEVICES[device][0]


@pytest.mark.parametrize("mode", list(Mode))
def test_the_largest_tile_fits_the_smallest_device(mode):
    """Backward of add+SiLU from bfloat16 to float32."""
    problem = _native.slab.Problem(
        _native.slab.Shape(1, 10**6, 64, 1), 4, 2, 8 + 16 + 16, 0, 24, True
    )
    assert _native.slab.make_plan(problem, _native.Device(*DEVICES["A10"]), mode) is not None


@pytest.mark.parametrize("mode", list(Mode))
@pytest.mark.parametrize("inner", [1, 7, 4096])
def test_a_group_that_python_fuses_has_a_plan_of_whole_groups(inner, mode):
    for group in filter(lambda group: fits_a_block(group, inner), range(2, 300)):
        for groups, size in ((1, 2), (3, 4), (8, 2)):
            plan, _ = plan_for((2, 100, groups * group, inner), "A10", mode, size, 2, group=group)
            assert plan.slab_channels % group == 0 and plan.warps % plan.bands == 0


@pytest.mark.parametrize("shape", [(1, 2**16, 320, 1), (1, 1, 320, 2**16)], ids=str)
def test_one_sample_fills_the_device(shape):
    assert plan_for(shape, group=10)[0].blocks >= 0.85 * DEVICES["H100"][0]


def test_what_fits_on_chip_stays_there():
    plan, _ = plan_for((1, 20_000, 320, 1))
    assert plan.rounds == 1 and plan.pinned == plan.tiles


@pytest.mark.parametrize("kept", [2, 3])
def test_tiles_that_are_not_pinned_have_room_in_the_ring(kept):
    short_rings = 0
    for rows in range(1000, 120_000, 250):
        plan, _ = plan_for((1, rows, 128, 1), kept=kept)
        tile_bytes, streamed = 16 * kept * 32 * plan.warps, plan.tiles - plan.pinned
        assert (plan.pinned + min(streamed, 4)) * tile_bytes < plan.shared_bytes
        short_rings += (plan.pinned + 4) * tile_bytes > plan.shared_bytes and streamed > 0
    assert short_rings


def test_many_channels_go_through_in_rounds():
    plan, _ = plan_for((1, 96, 200, 4096), size=4, kept=2)
    assert plan.rounds > 1 and plan.pinned > 0.5 * plan.tiles


@pytest.mark.parametrize("shape", [(1, 10**6, 64, 1), (1, 5000, 320, 1), (1, 96, 200, 4096)])
def test_given_statistics_are_applied_by_short_lived_blocks(shape):
    plan, _ = plan_for(shape, mode=Mode.APPLY)
    assert plan.short_lived and plan.tiles < 8 and plan.blocks >= 2 * DEVICES["H100"][0]


def test_positions_past_31_bits_are_not_short_lived():
    assert not plan_for((1, 2**31, 8, 1), mode=Mode.APPLY)[0].short_lived


def test_small_arrays_need_one_block_a_slab():
    assert plan_for((1, 64, 1024, 1))[0].blocks_per_slab == 1


def test_a_cooperative_plan_can_be_too_large_for_the_real_chip():
    """The GPU tests pretend to have this device, to see the handler choose the split kernels."""
    for late_bytes, group in ((16, 1), (0, 4)):
        shape = _native.slab.Shape(1, 2_000_000, 4, 1)
        problem = _native.slab.Problem(shape, 4, 4, 16, late_bytes, 16, late_bytes > 0, group)
        plan = _native.slab.make_plan(problem, small_device(256, 160), Mode.FUSED)
        # Such a block needs a multiprocessor to itself, and no chip has as many.
        assert plan.cooperative and plan.shared_bytes > 120 << 10 and plan.blocks > 200


@pytest.mark.parametrize("mode", list(Mode))
@pytest.mark.parametrize(
    "shape",
    [(2**31 - 4096, 2, 1, 1), (2**31 - 4096, 1, 3, 2), (1, 2, 2**32, 1), (1, 1, 1, 2**33 + 1)],
    ids=str,
)
def test_what_python_allows_has_a_plan(shape, mode):
    assert plan_for(shape, mode=mode)[0] is not None


def test_more_slabs_than_a_grid_holds_have_no_plan():
    assert plan_for((2**31, 2, 1, 1))[0] is None


@pytest.mark.parametrize(
    ("shape", "size", "aligned", "vector_size"),
    [
        ((1, 9, 64, 1), 2, True, 8),
        ((1, 9, 12, 1), 4, True, 4),
        ((1, 9, 12, 1), 2, True, 4),
        ((1, 9, 10, 1), 2, True, 1),
        ((1, 9, 3, 64), 2, True, 8),
        ((1, 9, 64, 49), 2, True, 8),
        ((1, 9, 64, 3), 2, True, 1),
        ((1, 80_000, 27, 1), 2, True, 8),
        ((1, 8_000, 27, 1), 2, True, 4),
        ((1, 80_004, 27, 1), 2, True, 4),
        ((1, 80_001, 27, 1), 2, True, 1),
        ((1, 200_000, 36, 1), 2, True, 8),
        ((1, 9, 64, 1), 2, False, 1),
    ],
)
def test_vector_sizes(shape, size, aligned, vector_size):
    assert (
        _native.slab.choose_vectorization(_native.slab.Shape(*shape), size, aligned).vector_size
        == vector_size
    )
