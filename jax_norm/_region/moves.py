"""Moves: steps that change where elements lie, and not their values.

A `Move` says how a *whole* array, which a region reads or writes, is made of one or more *parts*,
which are what lies in memory. Each element of the whole is one element of one part. So a move
*gathers* an operand from its parts, and *scatters* a result into them, with zeros wherever a part
has elements to spare. Each of the two is the other's transpose, so a gradient has its array's move.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_norm._region.arrays import Arrays, Names, Shape

Kind = Literal["part", "reshape", "transpose", "slice", "join"]

_REST = "rest_of_"


@dataclasses.dataclass(frozen=True)
class Move:
    """An array of that `shape`: a part itself, or one step on its `sources`.

    Attributes:
      param: A transpose's order of axes, the index where a slice starts, or a join's axis alone.
    """

    shape: Shape
    kind: Kind = "part"
    param: Shape = ()
    sources: tuple["Move", ...] = ()

    @classmethod
    def joined(cls, sources: Sequence["Move"], axis: int) -> "Move":
        """Returns their concatenation."""
        shape = [*sources[0].shape]
        shape[axis] = sum(source.shape[axis] for source in sources)
        return cls(tuple(shape), "join", (int(axis),), tuple(sources))

    @classmethod
    def stacked(cls, sources: Sequence["Move"], axis: int) -> "Move":
        """Returns their concatenation along a new axis."""
        sizes = sources[0].shape
        return cls.joined([s.reshaped((*sizes[:axis], 1, *sizes[axis:])) for s in sources], axis)

    def reshaped(self, shape: Shape) -> "Move":
        source = self.sources[0] if self.kind == "reshape" else self
        return source if shape == source.shape else Move(shape, "reshape", (), (source,))

    def transposed(self, order: Iterable[int]) -> "Move":
        order = tuple(map(int, order))
        if order == tuple(range(len(order))):
            return self
        return Move(tuple(self.shape[axis] for axis in order), "transpose", order, (self,))

    def sliced(self, start: Iterable[int], shape: Shape) -> "Move":
        return Move(shape, "slice", tuple(map(int, start)), (self,))

    @property
    def parts(self) -> list[Shape]:
        """The shapes of its parts, in order."""
        return [part for source in self.sources for part in source.parts] or [self.shape]

    @property
    def stored(self) -> int:
        """The elements in all of its parts together."""
        return sum(map(math.prod, self.parts))

    def with_first_axis(self, size: int) -> "Move":
        """Returns the same move for a batch of that many arrays."""
        sources = tuple(source.with_first_axis(size) for source in self.sources)
        return Move((size, *self.shape), self.kind, _STEPS[self.kind].batch(self.param), sources)

    def gather(self, parts: Iterator[jax.Array]) -> jax.Array:
        """Returns the whole, and takes as many parts as that needs."""
        arrays = [source.gather(parts) for source in self.sources] or [next(parts)]
        return _STEPS[self.kind].gather(self, *arrays)

    def scatter(self, whole: jax.Array) -> list[jax.Array]:
        """Returns the parts."""
        arrays = _STEPS[self.kind].scatter(self, whole)
        pairs = zip(self.sources, arrays, strict=False)
        return [part for source, array in pairs for part in source.scatter(array)] or arrays


Moves = Mapping[str, Move]  # By the names of the wholes.


def part_name(name: str, number: int) -> str:
    """Returns the name of one of an array's parts. The first has the array's own."""
    return f"{name}.{number}" if number else name


def part_names(moves: Moves, names: Iterable[str]) -> Names:
    """Returns the names of all parts of those arrays. One with no move is its own only part."""
    counts = ((name, len(moves[name].parts) if name in moves else 1) for name in names)
    return tuple(part_name(name, number) for name, count in counts for number in range(count))


def rest_name(name: str) -> str:
    """Returns the name of an operand's part as it is passed on, or of the gradient that comes back.

    _rewrite/moves/sharing.py explains that. A call adds such a gradient to its result's own part.
    """
    return _REST + name


def is_rest(name: str) -> bool:
    return name.startswith(_REST)


def owner_of_rest(name: str) -> str:
    return name.removeprefix(_REST)


def whole_name(part: str) -> str:
    return part.partition(".")[0]


def whole_names(parts: Iterable[str]) -> Names:
    return tuple(dict.fromkeys(map(whole_name, parts)))


def parts_of(name: str, move: Move, arrays: Arrays) -> list[jax.Array]:
    """Returns an array's parts. An absent one is a gradient that is zero."""
    like = next(array for part, array in arrays.items() if whole_name(part) == name)
    pairs = zip(part_names({name: move}, [name]), move.parts, strict=True)
    return [arrays[part] if part in arrays else jnp.zeros_like(like, shape=s) for part, s in pairs]


def gather_all(moves: Moves, parts: Arrays) -> Arrays:
    """Returns the wholes, in the order of their first parts."""
    return {
        name: moves[name].gather(iter(parts_of(name, moves[name], parts)))
        if name in moves
        else parts[name]
        for name in whole_names(parts)
    }


def scatter_all(moves: Moves, wholes: Arrays) -> Arrays:
    parts = (moves[n].scatter(array) if n in moves else [array] for n, array in wholes.items())
    return dict(zip(part_names(moves, wholes), itertools.chain(*parts), strict=True))


def _slice(move: Move, array: jax.Array) -> jax.Array:
    return jax.lax.slice(array, move.param, [*map(sum, zip(move.param, move.shape, strict=True))])


def _pad(move: Move, array: jax.Array) -> list[jax.Array]:
    sizes = zip(move.param, move.shape, move.sources[0].shape, strict=True)
    edges = [(start, whole - start - size, 0) for start, size, whole in sizes]
    return [jax.lax.pad(array, np.zeros((), array.dtype), edges)]


def _split(move: Move, array: jax.Array) -> list[jax.Array]:
    (axis,) = move.param
    return [*jax.lax.split(array, [source.shape[axis] for source in move.sources], axis)]


class _Step(NamedTuple):
    """A kind of step in JAX. index_maps.py has what it does to addresses.

    Attributes:
      gather: Makes the step's array of its sources' arrays.
      scatter: Does the reverse.
      batch: Gives the step's parameter one more first axis.
    """

    gather: Callable[..., jax.Array]
    scatter: Callable[[Move, jax.Array], list[jax.Array]]
    batch: Callable[[Shape], Shape] = lambda param: param


_STEPS: dict[Kind, _Step] = {
    "part": _Step(lambda _, array: array, lambda _, array: [array]),
    "reshape": _Step(
        lambda move, array: array.reshape(move.shape),
        lambda move, array: [array.reshape(move.sources[0].shape)],
    ),
    "transpose": _Step(
        lambda move, array: array.transpose(move.param),
        lambda move, array: [array.transpose(np.argsort(move.param).tolist())],
        lambda order: (0, *(axis + 1 for axis in order)),
    ),
    "slice": _Step(_slice, _pad, lambda start: (0, *start)),
    "join": _Step(
        lambda move, *arrays: jax.lax.concatenate(arrays, *move.param),
        _split,
        lambda axis: (axis[0] + 1,),
    ),
}
