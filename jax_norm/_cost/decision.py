"""Decides between the kernels and XLA. docs/performance.md describes the rules."""

import dataclasses
import enum
from typing import NamedTuple

from jax_norm._cost import profile
from jax_norm._cost.estimates import on_kernels, on_xla
from jax_norm._cost.work import RowSizes, SlabSizes, Work
from jax_norm._region.region import Implementation

XLA_IS_FASTER = "XLA is faster for this shape"
SMALL_CALL = "without a gradient, XLA takes so small a call"
GIVEN_STATISTICS = "with given statistics it is element-wise, and XLA fuses it with its neighbours"

# Tests switch this off, so that their small arrays reach the kernels.
use_cost_model = True

# With no gradient, XLA is as fast as the kernels up to so many elements, by its number of launches.
SMALL_ELEMENTS = {1: 2**22, 2: 2**16}

# A softmax must have more elements, or XLA's further passes find them in L2, and longer rows.
_SMALL_SOFTMAX, _NARROW_SOFTMAX = 2**22, 32

# Both estimates can be off, so the kernels must win by this factor, give or take a microsecond.
MARGIN, TIE_MICROSECONDS = 1.2, 1.0

# Under `accelerate`, a short call of an ordinary layer keeps its kernel in a near tie. A model
# cannot feel the difference, and at small sizes it then takes the same path as at large ones.
_SHORT_MICROSECONDS, _SHORT_TIE_MICROSECONDS = 13.0, 2.0

# The kernels clearly lose if they take so many times XLA's time, and so much more.
_CLEAR_LOSS, _CLEAR_LOSS_MICROSECONDS = 1.5, 10.0


class Occasion(enum.Enum):
    """When a norm is decided on. Each occasion knows something that the others do not."""

    CALL = enum.auto()  # A public function is called.
    FUSION = enum.auto()  # The rewriter is about to give it its neighbours.
    FUSED = enum.auto()  # It has them.
    UNSEEN = enum.auto()  # It waited for a rewriter, which did not reach it. The kernels take it.
    LOWERING = enum.auto()  # Only now is a device's shard known, and whether a gradient is taken.


@dataclasses.dataclass(frozen=True)
class Case:
    """What a decision goes by.

    Attributes:
      obstacle: What no kernel can take, if anything.
      work: What the estimates go by, or None if XLA is always far slower, as with dropout.
      may_be_rows: Whether a group norm's operands would stay small on the row kernels.
      xla_launches: While lowering a call that serves no gradient: XLA's launches for it, if few.
    """

    occasion: Occasion
    implementation: Implementation
    obstacle: str | None = None
    work: Work | None = None
    has_given_statistics: bool = False
    may_be_rows: bool = False
    elements: int = 0
    xla_launches: int | None = None


class Decision(NamedTuple):
    """`reason` says why a norm takes plain JAX, and is None for the kernels."""

    reason: str | None
    as_rows: bool = False  # Whether a group or instance norm runs on the row kernels.


class Estimate(NamedTuple):
    """The microseconds for forward and backward."""

    kernels: float
    xla: float

    @classmethod
    def of(cls, work: Work) -> "Estimate":
        own = profile.current()
        return cls(*(side(work, own.gpu).microseconds(own) for side in (on_kernels, on_xla)))


def decide(case: Case) -> Decision:
    """Returns the norm's path. Raises if "cuda" demands what no kernel does."""
    if case.implementation == "xla":
        return Decision("implementation='xla'")
    if case.obstacle and case.implementation == "cuda":
        raise ValueError(f"implementation='cuda' has no kernel for {case.obstacle}")
    if case.obstacle:
        return Decision(f"no kernel for {case.obstacle}")

    work, as_rows = case.work, _suits_rows(case)
    if case.implementation or case.occasion == Occasion.UNSEEN:
        return Decision(None, as_rows)
    if use_cost_model and case.occasion == Occasion.FUSION and case.has_given_statistics:
        return Decision(GIVEN_STATISTICS)
    work = dataclasses.replace(work, as_rows=True) if work and as_rows else work
    if use_cost_model and work and _xla_is_faster(work, case.occasion):
        return Decision(XLA_IS_FASTER)
    is_small = case.xla_launches and case.elements <= SMALL_ELEMENTS[case.xla_launches]
    return Decision(SMALL_CALL) if is_small else Decision(None, as_rows)


def _suits_rows(case: Case) -> bool:
    """Returns whether the row kernels can run a group norm, and faster than the slab kernels."""
    work = case.work
    if not (case.may_be_rows and work and isinstance(work.sizes, SlabSizes)):
        return False
    rows = work.sizes.as_rows()
    if rows is None or not use_cost_model:
        return rows is not None and not rows.spreads
    return Estimate.of(dataclasses.replace(work, as_rows=True)).kernels < Estimate.of(work).kernels


def _xla_is_faster(work: Work, occasion: Occasion) -> bool:
    is_narrow = isinstance(work.sizes, RowSizes) and work.sizes.width <= _NARROW_SOFTMAX
    if work.is_softmax and (is_narrow or work.elements <= _SMALL_SOFTMAX):
        return True
    kernels, xla = Estimate.of(work)
    if occasion in (Occasion.FUSION, Occasion.LOWERING):  # These see only a part of the work.
        return kernels > _CLEAR_LOSS * xla + _CLEAR_LOSS_MICROSECONDS
    if occasion == Occasion.FUSED and kernels < _SHORT_MICROSECONDS and work.is_ordinary:
        return kernels > xla + _SHORT_TIE_MICROSECONDS
    return MARGIN * kernels > xla + TIE_MICROSECONDS
