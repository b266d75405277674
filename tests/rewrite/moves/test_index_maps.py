"""An index map finds each element where the move's own steps put it."""

import math

import jax
import numpy as np
import pytest

from jax_norm._region.index_maps import can_read, can_write, gaps_of, index_maps
from jax_norm._region.moves import Move

pytestmark = pytest.mark.once


def random_move(rng, shape, depth):
    """Returns a move of that shape."""
    axis, kind = int(rng.integers(len(shape))), rng.integers(4) if depth else None

    def source(size):
        return random_move(rng, (*shape[:axis], size, *shape[axis + 1 :]), depth - 1)

    unit = 8 if axis == len(shape) - 1 and rng.random() < 0.8 else 1
    if kind == 0:
        order = [*rng.permutation(len(shape) - 1), len(shape) - 1]
        inner = tuple(shape[i] for i in np.argsort(order))
        return random_move(rng, inner, depth - 1).transposed(order)
    if kind == 1:
        before, after = (unit * int(n) for n in rng.integers(2, size=2))
        start = [before * (i == axis) for i in range(len(shape))]
        return source(shape[axis] + before + after).sliced(start, shape)
    if kind == 2 and shape[axis] > unit:
        cut = unit * int(rng.integers(1, math.ceil(shape[axis] / unit)))
        return Move.joined([source(cut), source(shape[axis] - cut)], axis)
    if kind == 3 and len(shape) > 2:
        return random_move(rng, (shape[1], shape[0], *shape[2:]), depth - 1).reshaped(shape)
    return Move(shape)


def in_numpy(move, parts):
    arrays = [in_numpy(source, parts) for source in move.sources]
    match move.kind:
        case "part":
            return next(parts)
        case "reshape":
            return arrays[0].reshape(move.shape)
        case "transpose":
            return arrays[0].transpose(move.param)
        case "slice":
            return arrays[0][(*map(slice, move.param, np.add(move.param, move.shape)),)]
    return np.concatenate(arrays, *move.param)


def numbered_parts(move):
    """Each element holds its index, and in the millions its part's number."""
    parts = enumerate(move.parts)
    return [np.arange(math.prod(shape)).reshape(shape) + 10**6 * i for i, shape in parts]


def by_maps(move):
    found = np.full(math.prod(move.shape), -1)
    for number, (base, axes) in enumerate(index_maps(move)):
        digits = np.unravel_index(np.arange(found.size), [axis.size for axis in axes])
        pairs = [*zip(digits, axes, strict=True)]
        has = np.all([(a.start <= digit) & (digit < a.stop) for digit, a in pairs], axis=0)
        assert (found[has] == -1).all()
        found[has] = (base + sum(digit * a.stride for digit, a in pairs) + 10**6 * number)[has]
    return found.reshape(move.shape)


MOVES = [
    random_move(rng, (*map(int, rng.choice([1, 2, 4, 6], 3)), 96), depth=3)
    for rng in map(np.random.default_rng, range(1500))
]


def test_maps():
    mapped = [move for move in MOVES if index_maps(move)]
    assert len(mapped) > 1000
    for move in mapped:
        expected = in_numpy(move, iter(numbered_parts(move)))
        np.testing.assert_array_equal(by_maps(move), expected, str(move))
        if can_read(move):
            blocks = expected.reshape(-1, 8)
            assert (blocks == blocks[:, :1] // 8 * 8 + np.arange(8)).all()


def test_gaps_are_all_that_the_whole_leaves_of_its_parts():
    written = [*filter(can_write, MOVES)]
    assert sum(any(gaps_of(move)) for move in written) > 50
    for move in written:
        used = by_maps(move).ravel()
        for part, gaps in zip(numbered_parts(move), gaps_of(move), strict=True):
            is_cleared = np.zeros(part.size, bool)
            for start, width, pitch, rows in gaps:
                is_cleared[np.add.outer(start + pitch * np.arange(rows), np.arange(width))] = True
            np.testing.assert_array_equal(is_cleared, ~np.isin(part.ravel(), used), str(move))


@pytest.mark.parametrize("move", MOVES[:12], ids=range(12))
def test_scattering_is_the_transpose_of_gathering(move):
    batch = move.with_first_axis(2)
    parts = [np.float32([part, -part]) for part in numbered_parts(move)]

    @jax.jit
    def run(parts):
        whole, pull_back = jax.vjp(lambda parts: batch.gather(iter(parts)), parts)
        return whole, batch.scatter(whole), *pull_back(whole)

    whole, scattered, gradients = run(parts)
    np.testing.assert_array_equal(whole[0], in_numpy(move, iter(numbered_parts(move))))
    jax.tree.map(np.testing.assert_array_equal, scattered, gradients)
