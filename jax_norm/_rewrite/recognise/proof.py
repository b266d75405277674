"""Checks whether a polynomial is a norm:

    y = (x - mean) * factor(variance) * scale + bias
    y = x * factor(mean square) * scale + bias

Scale and bias must have no x in them, and each element must meet the moments that it is part of.
"""

import dataclasses
import math

import numpy as np

from jax_norm._rewrite.recognise import algebra, indexing
from jax_norm._rewrite.recognise.algebra import (
    Atom,
    Element,
    Function,
    Moment,
    Operand,
    Over,
    Polynomial,
    Stacked,
    Symbol,
)
from jax_norm._rewrite.recognise.indexing import Indexing, NotProved

MEAN = Symbol("mean")
VARIANCE = Symbol("variance")  # For a norm that subtracts no mean, the mean square.

_EXPONENTS = {"sqrt": 0.5, "rsqrt": -0.5}

# A norm's constants are merged into one for the variance and one for the scale. Outside these
# ranges, the user's code may need them where they are, to keep its values within float32's range.
_VARIANCE_FACTORS, _SCALE_FACTORS = (2.0**-16, 2.0**40), (2.0**-40, 2.0**16)
_FLOAT32 = np.finfo(np.float32)


@dataclasses.dataclass(frozen=True)
class Form:
    """A norm, with every indexing as y has it.

    Attributes:
      normalized: The digits of x that the moments are taken over.
      factor: A polynomial in functions of `VARIANCE`, or None for rsqrt(variance + epsilon).
    """

    x: Indexing
    normalized: Indexing
    over: Over
    centered: bool
    epsilon: float
    factor: Polynomial | None
    scale: Polynomial
    bias: Polynomial


@algebra.cached_by_precision
def prove(y: Polynomial, size: int) -> Form:
    """Returns y as a norm, or raises `NotProved`. y must have `size` elements, as x does."""
    x, over, normalized, centered = _statistics(y, size)
    y = with_symbols(y, centered)
    factor, scale = _factor_and_scale(y, x)
    bias = frozenset(pair for pair in y if not algebra.has(frozenset([pair]), Element, Symbol))
    deviation = algebra.subtract(algebra.of(x), algebra.of(MEAN) if centered else algebra.ZERO)
    if not algebra.are_equal(y - bias, algebra.multiply(deviation, _slope(y, x))):
        raise NotProved("it does not subtract the mean that its variance is taken about")

    form = _with_epsilon(Form(x.indexing, normalized, over, centered, 0.0, factor, scale, bias))
    if not _keeps_range(factor, form.scale, bias):
        raise NotProved("merging its factors could overflow where they do not")
    return form


def _statistics(y: Polynomial, size: int) -> tuple[Element, Over, Indexing, bool]:
    """Returns y's element of x, what its moments are over, those digits, and whether one is a mean.

    Raises unless y has one element, and a second moment that this element is part of.
    """
    atoms = algebra.atoms(y)
    elements = [atom for atom in atoms if isinstance(atom, Element)]
    moments = [atom for atom in atoms if isinstance(atom, Moment)]
    if not any(moment.power == 2 for moment in moments) or algebra.has(y, Stacked):
        raise NotProved
    if len(elements) != 1 or indexing.count(elements[0].indexing) != size:
        raise NotProved
    if len({moment.over for moment in moments}) > 1:
        raise NotProved("its mean and its variance are over different axes")
    (x,), over = elements, moments[0].over
    kept, normalized = indexing.separate(x.indexing, over.digits)
    if any(moment.indexing != kept for moment in moments):
        raise NotProved("its statistics come back along other axes than they were taken over")
    if not normalized:
        raise NotProved
    return x, over, normalized, any(moment.power == 1 for moment in moments)


def _slope(y: Polynomial, x: Element) -> Polynomial:
    """Returns what x is multiplied by in y."""
    return algebra.add(*(algebra.term(m - {(x, 1)}, c) for m, c in y if (x, 1) in m))


def _factor_and_scale(y: Polynomial, x: Element) -> tuple[Polynomial, Polynomial]:
    """Returns y's slope as a function of the variance, times a polynomial in the operands."""
    slope = _slope(y, x)
    factors = {frozenset(pair for pair in m if not isinstance(pair[0], Operand)) for m, _ in slope}
    if len(factors) != 1 or algebra.has(slope, Element):
        raise NotProved
    (powers,) = factors
    factor = algebra.term(powers)
    if MEAN in algebra.atoms(factor):
        raise NotProved("it does not divide by a function of the variance alone")
    if not algebra.has(factor, Function):
        raise NotProved
    return factor, frozenset((m - powers, c) for m, c in slope)


def _with_epsilon(form: Form) -> Form:
    """Returns the form without its `factor`, if that is a multiple of rsqrt(variance + epsilon)."""
    assert form.factor is not None
    match _as_power(form.factor):
        case coefficient, epsilon, -0.5 if epsilon == 0 or _FLOAT32.tiny <= epsilon <= _FLOAT32.max:
            scale = algebra.scaled(form.scale, coefficient)
            return dataclasses.replace(form, epsilon=epsilon, factor=None, scale=scale)
    return form


def _keeps_range(factor: Polynomial, scale: Polynomial, bias: Polynomial) -> bool:
    """Returns whether the merged constants, scale and bias are finite where the steps are.

    A product of two arrays need not be. Nor need `y * g + g`, which `(y + 1) * g` would become.
    """
    arguments = [arg for atom in algebra.atoms(factor) for arg in getattr(atom, "args", ())]
    of_variance = [c for p in arguments for m, c in p if VARIANCE in dict(m)]
    in_scale, in_bias = (
        {atom.number for atom in algebra.atoms(p) if isinstance(atom, Operand)}
        for p in (scale, bias)
    )
    return (
        all(_VARIANCE_FACTORS[0] <= abs(c) <= _VARIANCE_FACTORS[1] for c in of_variance)
        and all(_SCALE_FACTORS[0] <= abs(c) <= _SCALE_FACTORS[1] for _, c in scale)
        and all(sum(n for _, n in monomial) <= 1 for monomial, _ in scale | bias)
        and in_scale.isdisjoint(in_bias)
    )


def with_symbols(p: Polynomial, centered: bool) -> Polynomial:
    """Writes moments in terms of `MEAN` and `VARIANCE`."""
    mean, variance = algebra.of(MEAN), algebra.of(VARIANCE)

    def replace(atom: Atom) -> Polynomial:
        if isinstance(atom, Moment) and atom.power == 1:
            return mean
        if isinstance(atom, Moment):
            return algebra.add(variance, algebra.power(mean, 2)) if centered else variance
        # A variance is never negative. A clamp is there for rounding, and the kernels have one.
        clamped = _clamped(atom) if isinstance(atom, Function) else None
        return clamped if clamped and _as_line(clamped) else algebra.of(atom)

    return algebra.substitute(p, replace)


def _clamped(function: Function) -> Polynomial | None:
    """Returns p, if the function and its slope are p's wherever p is positive, 0 or NaN.

    `where(p > 0, p, 0)` is no such function: it stops a NaN, and the gradient at 0.
    """
    *_, p = (algebra.ZERO, *(arg for arg in function.args if arg))
    zero = algebra.ZERO
    clamps = [Function("abs", (p,)), Function("max", (p, zero)), Function("max", (zero, p))]
    clamps.append(Function("select_n", (algebra.term([(Function("lt", (p, zero)), 1)]), p, zero)))
    return p if function in clamps else None


def _as_line(p: Polynomial) -> tuple[float, float] | None:
    """Returns (a, epsilon), if p is a * (variance + epsilon) and cannot be negative."""
    terms = dict(p)
    slope, offset = terms.pop(frozenset([(VARIANCE, 1)]), 0.0), terms.pop(frozenset(), 0.0)
    return (slope, offset / slope) if not terms and slope > 0 and offset >= 0 else None


def _as_power(p: Polynomial) -> tuple[float, float, float] | None:
    """Returns (a, epsilon, exponent), if p is a * (variance + epsilon) ** exponent and a > 0."""
    if line := _as_line(p):
        return *line, 1.0
    if len(p) != 1:
        return None
    ((monomial, coefficient),) = p
    epsilons, total = set(), 0.0
    for atom, count in monomial:
        if not isinstance(atom, Function):
            return None
        is_pow = atom.op == "pow"
        exponent = algebra.as_constant(atom.args[1]) if is_pow else _EXPONENTS.get(atom.op)
        exponent = atom.param if atom.op == "integer_pow" else exponent
        if exponent is None or not abs(exponent) <= 2 or not (base := _as_power(atom.args[0])):
            return None
        coefficient *= base[0] ** (exponent * count)
        epsilons.add(base[1])
        total += base[2] * exponent * count
    is_valid = len(epsilons) == 1 and 0 < coefficient < math.inf
    return (coefficient, epsilons.pop(), total) if is_valid else None
