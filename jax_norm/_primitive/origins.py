"""Lets code that handles whole arrays give their parts to the kernels.

Such code gets wholes that plain JAX has gathered. Each one that it passes on to a kernel is swapped
for its parts there, which leaves the gathering as dead code. Any other use of it is still right,
and costs the copy that it would have cost anyway.
"""

import dataclasses
from typing import NamedTuple

import jax

from jax_norm._backends.codegen.buffers import MAX_BUFFERS
from jax_norm._backends.task import shape_of_x
from jax_norm._primitive.call import Bind, Call
from jax_norm._region.arrays import Arrays
from jax_norm._region.index_maps import can_read, can_write
from jax_norm._region.moves import Move, Moves, part_names, parts_of, scatter_all, whole_names


class _Origin(NamedTuple):
    whole: jax.Array  # It is kept alive, so that no other array gets its id.
    move: Move
    parts: list[jax.Array]


class Origins:
    """Remembers what each whole was gathered from. `moves` has those of operands and results."""

    def __init__(self, moves: Moves) -> None:
        self._moves = moves
        self._known: dict[int, _Origin] = {}

    def gather(self, parts: Arrays) -> Arrays:
        """Returns the wholes."""
        return self._gather(self._moves, parts)

    def scatter(self, wholes: Arrays) -> Arrays:
        """Returns the parts."""
        return self._scatter(self._moves, wholes)

    def bind(self, bind: Bind, call: Call, operands: Arrays) -> Arrays:
        """Makes a call of wholes, as one of their parts wherever a kernel can follow the moves."""
        origins = {name: self._known.get(id(array)) for name, array in operands.items()}
        moves = {name: o.move for name, o in origins.items() if o and can_read(o.move)}
        for name in call.results:
            move, shape = self._moves.get(name), shape_of_x(operands)
            if move and call.task.type_of(name).shape(shape) == move.shape and can_write(move):
                moves[name] = move
        if not moves or len(part_names(moves, [*operands, *call.results])) > MAX_BUFFERS:
            return bind(call, operands)
        of_parts = dataclasses.replace(
            call,
            task=dataclasses.replace(call.task, moves=tuple(moves.items())),
            results=part_names(moves, call.results),
            linear=part_names(moves, call.linear),
        )
        return self._gather(moves, bind(of_parts, self._scatter(moves, operands)))

    def _gather(self, moves: Moves, parts: Arrays) -> Arrays:
        wholes = {}
        for name in whole_names(parts):
            if move := moves.get(name):
                arrays = parts_of(name, move, parts)
                whole = wholes[name] = move.gather(iter(arrays))
                self._known[id(whole)] = _Origin(whole, move, arrays)
            else:
                wholes[name] = parts[name]
        return wholes

    def _scatter(self, moves: Moves, wholes: Arrays) -> Arrays:
        parts: Arrays = {}
        for name, whole in wholes.items():
            origin = self._known.get(id(whole))
            if origin and origin.move == moves.get(name):
                parts |= zip(part_names(moves, [name]), origin.parts, strict=True)
            else:
                parts |= scatter_all(moves, {name: whole})
        return parts
