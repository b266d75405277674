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
from jax_norm._region.index_maps import can_read, can_write, turned
from jax_norm._region.moves import (
    Move,
    Moves,
    part_names,
    parts_of,
    rest_name,
    scatter_all,
    whole_names,
)


class _Origin(NamedTuple):
    whole: jax.Array  # It is kept alive, so that no other array gets its id.
    move: Move
    parts: list[jax.Array]
    rest: jax.Array | None = None  # What has already been added to its part.


class Origins:
    """Remembers what each whole was gathered from.

    `moves` has those of operands and results, and `rests` what is added to some results' parts.
    """

    def __init__(self, moves: Moves, rests: Arrays | None = None) -> None:
        self._moves, self._rests = moves, rests or {}
        self._known: dict[int, _Origin] = {}

    def gather(self, parts: Arrays) -> Arrays:
        """Returns the wholes."""
        return self._gather(self._moves, parts)

    def scatter(self, wholes: Arrays) -> Arrays:
        """Returns the parts, with their rests."""
        parts = self._scatter(self._moves, wholes, self._rests)
        for name in self._rests.keys() & wholes.keys():
            origin = self._known.get(id(wholes[name]))
            if not origin or origin.rest is not self._rests[name]:
                parts[name] += self._rests[name]
        return parts

    def bind(self, bind: Bind, call: Call, operands: Arrays) -> Arrays:
        """Makes a call of wholes, as one of their parts wherever a kernel can follow the moves."""
        moves = self._moves_in(call, operands)
        rests = {
            name: self._rests[name]
            for name in call.results
            if name in moves and name in self._rests
        }
        if not moves or len(part_names(moves, [*operands, *call.results, *rests])) > MAX_BUFFERS:
            return bind(call, operands)
        of_rests = {rest_name(name): moves[name] for name in rests}
        of_parts = dataclasses.replace(
            call,
            task=dataclasses.replace(call.task, moves=tuple((moves | of_rests).items())),
            results=part_names(moves, call.results),
            linear=(*part_names(moves, call.linear), *of_rests),
        )
        parts = self._scatter(moves, operands, {}) | dict(
            zip(of_rests, rests.values(), strict=True)
        )
        wholes = self._gather(moves, bind(of_parts, parts))
        for name, rest in rests.items():
            self._known[id(wholes[name])] = self._known[id(wholes[name])]._replace(rest=rest)
        return wholes

    def _moves_in(self, call: Call, operands: Arrays) -> dict[str, Move]:
        origins = {name: self._known.get(id(array)) for name, array in operands.items()}
        moves = {n: o.move for n, o in origins.items() if o and can_read(turned(o.move) or o.move)}
        for name in call.results:
            move, shape = self._moves.get(name), shape_of_x(operands)
            is_whole = move and call.task.type_of(name).shape(shape) == move.shape
            if move and is_whole and can_write(turned(move) or move):
                moves[name] = move
        if not (moves and call.is_arranged):
            return moves
        task = dataclasses.replace(call.task, moves=tuple(moves.items()))
        return dict(task.backend.moves_taken(task, operands, call.results))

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

    def _scatter(self, moves: Moves, wholes: Arrays, rests: Arrays) -> Arrays:
        parts: Arrays = {}
        for name, whole in wholes.items():
            origin = self._known.get(id(whole))
            fits = origin and (origin.rest is None or origin.rest is rests.get(name))
            if origin and fits and origin.move == moves.get(name):
                parts |= zip(part_names(moves, [name]), origin.parts, strict=True)
            else:
                parts |= scatter_all(moves, {name: whole})
        return parts
