"""Polynomials in an array x, in its moments, and in other arrays.

An identity between polynomials holds for all inputs, so it holds for their derivatives too. Each
*atom*, as the unknowns are called here, carries its indexing. So a moment that comes back along the
wrong axis is simply another atom than the right one.

Everything is immutable and names no variable of a jaxpr, so equal layers share cached results.
"""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, SupportsFloat, TypeAlias, TypeVar, cast

import numpy as np

from jax_norm._region.arrays import FLOAT32, FLOAT64
from jax_norm._rewrite.recognise import indexing
from jax_norm._rewrite.recognise.indexing import Indexing, Move, NotProved

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Two numbers are equal if they differ by a rounding in the norm's arithmetic, as 1 / 768 does from
# its literal. In float64, that allows for the algebra's own roundings too.
_TOLERANCES = {FLOAT32: 2**-23, FLOAT64: 2**-49}
_tolerance = contextvars.ContextVar("tolerance", default=_TOLERANCES[FLOAT32])

# No norm needs more than these, and they bound the cost of every step. A polynomial's *length* is
# its number of terms and atoms, with the arguments of each function written out at every use.
_MAX_TERMS, _MAX_POWER, _MAX_LENGTH = 24, 8, 256
_TOO_LONG = "its formula is too long to follow"

_cached = functools.lru_cache(maxsize=4096)


@contextlib.contextmanager
def precision_of(arithmetic: np.dtype) -> Iterator[None]:
    token = _tolerance.set(_TOLERANCES[arithmetic])
    try:
        yield
    finally:
        _tolerance.reset(token)


def cached_by_precision(function: _Function) -> _Function:
    cached = _cached(lambda _, *args: function(*args))
    return cast(_Function, functools.wraps(function)(lambda *args: cached(_tolerance.get(), *args)))


@dataclasses.dataclass(frozen=True)
class Element:
    """x."""

    indexing: Indexing


@dataclasses.dataclass(frozen=True)
class Operand:
    """Any other array, such as a scale."""

    indexing: Indexing
    number: int


@dataclasses.dataclass(frozen=True)
class Over:
    """What a moment is taken over: digits of x, and devices."""

    digits: Indexing = ()
    axis_names: tuple[Hashable, ...] = ()
    axis_index_groups: tuple[tuple[int, ...], ...] | None = None


@dataclasses.dataclass(frozen=True)
class Moment:
    """The mean of a power of x. Its indexing has the digits of x that it is not taken over."""

    indexing: Indexing
    power: int
    over: Over


@dataclasses.dataclass(frozen=True)
class Stacked:
    """Arrays that were stacked to share one collective. The indexing chooses among them."""

    indexing: Indexing
    args: tuple["Polynomial", ...]


@dataclasses.dataclass(frozen=True)
class Function:
    """A primitive of `elementwise.TABLE` on moments, where the result is no polynomial."""

    op: str
    args: tuple["Polynomial", ...]
    param: int | None = None


@dataclasses.dataclass(frozen=True)
class Symbol:
    """What `proof` puts in the place of moments."""

    name: str


Atom: TypeAlias = Element | Operand | Moment | Stacked | Function | Symbol
Monomial: TypeAlias = frozenset[tuple[Atom, int]]  # Each atom with its power.
Polynomial: TypeAlias = frozenset[tuple[Monomial, float]]  # Each monomial with its coefficient.

ZERO: Polynomial = frozenset()


def term(powers: Iterable[tuple[Atom, int]], coefficient: float = 1.0) -> Polynomial:
    return frozenset([(frozenset(powers), coefficient)]) if coefficient else ZERO


@_cached
def of(atom: Atom) -> Polynomial:
    return _within_limits(term([(atom, 1)]))


def constant(value: SupportsFloat) -> Polynomial:
    return term((), float(value))


def as_constant(p: Polynomial) -> float | None:
    return None if any(monomial for monomial, _ in p) else sum(c for _, c in p)


@_cached
def atoms(p: Polynomial) -> frozenset[Atom]:
    """Returns all atoms, including those inside functions and stacks."""
    outer = {atom for monomial, _ in p for atom, _ in monomial}
    return frozenset(outer).union(
        *(atoms(arg) for atom in outer for arg in getattr(atom, "args", ()))
    )


@_cached
def has(p: Polynomial, *kinds: type) -> bool:
    return any(isinstance(atom, kinds) for atom in atoms(p))


@cached_by_precision
def add(*ps: Polynomial) -> Polynomial:
    return _collect(pair for p in ps for pair in p)


@cached_by_precision
def multiply(p: Polynomial, q: Polynomial) -> Polynomial:
    if ZERO in (p, q) and atoms(p | q):  # 0 times NaN is not 0.
        raise NotProved
    return _collect((_product(m, n), a * b) for m, a in p for n, b in q)


def scaled(p: Polynomial, factor: float) -> Polynomial:
    return multiply(p, constant(factor)) if p else p


def subtract(p: Polynomial, q: Polynomial) -> Polynomial:
    return add(p, scaled(q, -1))


def are_equal(p: Polynomial, q: Polynomial) -> bool:
    a, b = dict(p), dict(q)
    return a.keys() == b.keys() and all(is_close(a[monomial], b[monomial]) for monomial in a)


def is_close(a: float, b: float) -> bool:
    return abs(a - b) <= _tolerance.get() * (abs(a) + abs(b))


def power(p: Polynomial, exponent: int) -> Polynomial:
    return functools.reduce(multiply, [p] * exponent, constant(1))


def substitute(p: Polynomial, replace: Callable[[Atom], Polynomial]) -> Polynomial:
    """Replaces each atom. `replace` sees a function or a stack after its arguments."""

    def value(atom: Atom) -> Polynomial:
        if isinstance(atom, Function | Stacked):
            atom = dataclasses.replace(atom, args=tuple(substitute(a, replace) for a in atom.args))
        return replace(atom)

    products = (
        functools.reduce(multiply, (power(value(atom), n) for atom, n in monomial), constant(c))
        for monomial, c in p
    )
    return add(*products)


@cached_by_precision
def moved(p: Polynomial, move: Move) -> Polynomial:
    def replace(atom: Atom) -> Polynomial:
        if isinstance(atom, Function | Symbol):
            return of(atom)
        return of(dataclasses.replace(atom, indexing=move(atom.indexing)))

    return substitute(p, replace) if atoms(p) else p


@cached_by_precision
def averaged(p: Polynomial, move: Move, devices: Over) -> Polynomial:
    """Returns the mean over the axes that `move` drops, and over those devices."""
    dropped = [axis for axis, new in enumerate(move.axes) if new is None]

    def along_dropped(atom: Atom) -> list[indexing.Digit]:
        digits = indexing.by_axis(getattr(atom, "indexing", ()), move.old)
        return [digit for axis in dropped for digit in digits[axis]]

    def varies(atom: Atom) -> bool:
        is_shared = isinstance(atom, Moment) and _same_devices(atom.over, devices)
        is_local = devices.axis_names and not (is_shared or isinstance(atom, Function))
        return bool(is_local or along_dropped(atom))

    def mean(atom: Atom, n: int) -> Atom:
        if isinstance(atom, Stacked) and n == 1 and not along_dropped(atom):
            return Stacked(
                move(atom.indexing), tuple(averaged(a, move, devices) for a in atom.args)
            )
        if isinstance(atom, Element) and n <= 2:
            atom, n = Moment(atom.indexing, n, Over()), 1
        if not isinstance(atom, Moment) or n != 1:
            raise NotProved
        digits = indexing.in_source([*atom.over.digits, *along_dropped(atom)])
        return Moment(move(atom.indexing), atom.power, _union(atom.over, devices, digits))

    def terms() -> Iterator[Polynomial]:
        for monomial, c in p:
            varying = [(a, n) for a, n in monomial if any(map(varies, atoms(of(a))))]
            if len(varying) > 1:
                raise NotProved
            rest = moved(term(monomial.difference(varying), c), move)
            yield multiply(rest, term((mean(*pair), 1) for pair in varying))

    return add(*terms())


def _same_devices(a: Over, b: Over) -> bool:
    return (a.axis_names, a.axis_index_groups) == (b.axis_names, b.axis_index_groups)


def _union(old: Over, new: Over, digits: Indexing) -> Over:
    has_groups = old.axis_index_groups or new.axis_index_groups
    if old.axis_names and new.axis_names and (has_groups or {*old.axis_names} & {*new.axis_names}):
        raise NotProved
    groups = old.axis_index_groups or new.axis_index_groups
    return Over(digits, old.axis_names + new.axis_names, groups)


def _product(m: Monomial, n: Monomial) -> Monomial:
    return frozenset((collections.Counter(dict(m)) + collections.Counter(dict(n))).items())


def _collect(terms: Iterable[tuple[Monomial, float]]) -> Polynomial:
    parts: dict[Monomial, list[float]] = collections.defaultdict(list)
    for monomial, coefficient in terms:
        parts[monomial].append(coefficient)
    result = []
    for monomial, coefficients in parts.items():
        if not all(map(math.isfinite, coefficients)):
            raise NotProved
        total = math.fsum(coefficients)
        if abs(total) > _tolerance.get() * sum(map(abs, coefficients)):
            result.append((monomial, total))
        elif has(term(monomial), Operand):  # A NaN in it would not cancel.
            raise NotProved
    return _within_limits(frozenset(result))


def _within_limits(p: Polynomial) -> Polynomial:
    powers = (n for monomial, _ in p for _, n in monomial)
    if len(p) > _MAX_TERMS or max(powers, default=0) > _MAX_POWER or _length(p) > _MAX_LENGTH:
        raise NotProved(_TOO_LONG)
    return p


@_cached
def _length(p: Polynomial) -> int:
    factors = [atom for monomial, _ in p for atom, _ in monomial]
    return (
        len(p) + len(factors) + sum(_length(arg) for a in factors for arg in getattr(a, "args", ()))
    )
