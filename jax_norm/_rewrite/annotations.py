"""Lets the passes see through `with_sharding_constraint` and `checkpoint_name`.

Such an *annotation* returns its argument. It is taken out of the graph, and put back afterwards. If
its value has meanwhile gone into a kernel, it goes on that kernel's result of the same shape.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jax_norm._region.from_jaxpr import name_of
from jax_norm._rewrite.graph import Graph
from jax_norm._rewrite.steps import have_one_type, shape, size

_CONSTRAINT = "sharding_constraint"
_TYPED_NAME = "CheckpointName"  # Under `jax_remat3`. It records its array's type.
NAMES = (_CONSTRAINT, "name", _TYPED_NAME)


def is_annotation(eqn: JaxprEqn) -> bool:
    return name_of(eqn) in NAMES


class AnnotatedGraph(Graph):
    """`keeps_names` is for the inside of a checkpoint with a policy, which may save a named value.

    That value must then stay in memory, so its name stays in the graph and ends a region.
    """

    def __init__(self, eqns: Iterable[JaxprEqn], outvars: Sequence[Any], keeps_names: bool) -> None:
        super().__init__(eqns, outvars)
        self._annotations: dict[Any, list[JaxprEqn]] = {}  # By the variable, in order.
        self._originals: dict[JaxprEqn, list[JaxprEqn]] = {}
        for eqn in self.eqns():
            if is_annotation(eqn) and (name_of(eqn) == _CONSTRAINT or not keeps_names):
                self._take_out(eqn)

    def _take_out(self, annotation: JaxprEqn) -> None:
        (before,), (after,) = annotation.invars, annotation.outvars
        source = self.producer(before)
        if source is None or not self.has_one_use(before) or not have_one_type(before, after):
            return
        joined = source.replace(outvars=[after if v is before else v for v in source.outvars])
        position = self.position(source)
        self._unlink(annotation)
        self._unlink(source)
        self._link(joined, position)
        self._annotations[after] = [*self._annotations.pop(before, []), annotation]
        self._originals[joined] = [*self._originals.pop(source, [source]), annotation]

    def is_annotated(self, var: Any) -> bool:
        return var in self._annotations

    def is_constrained(self, var: Any) -> bool:
        return any(name_of(eqn) == _CONSTRAINT for eqn in self._annotations.get(var, ()))

    def replace(self, old: Collection[JaxprEqn], new: list[JaxprEqn]) -> bool:
        """Replaces as `Graph` does. Fails too if a sharding constraint would lose its value."""
        results = [var for eqn in new for var in eqn.outvars]
        results.sort(key=lambda var: not self.is_used_outside(var, old))
        gone = [var for eqn in old for var in eqn.outvars if not self.is_used_outside(var, old)]
        moves = []
        for var in gone:
            for annotation in self._annotations.get(var, ()):
                target = next((r for r in results if _fits(annotation, r)), None)
                if target is not None:
                    moves.append((target, annotation))
                elif name_of(annotation) == _CONSTRAINT and size(var) >= max(map(size, results)):
                    return False
        if not super().replace(old, new):
            return False
        for var in gone:
            self._annotations.pop(var, None)
        for target, annotation in reversed(moves):
            self._annotations[target] = [annotation, *self._annotations.get(target, [])]
        return True

    def annotated(self) -> list[JaxprEqn]:
        """Returns the equations, with the annotations among them again."""
        if not self._originals:
            return self.eqns()
        result: list[JaxprEqn] = []
        for eqn in self.eqns():
            outvars = []
            following: list[JaxprEqn] = []
            for var in eqn.outvars:
                for annotation in reversed(self._annotations.get(var, [])):
                    before = Var(var.aval)
                    following.insert(0, annotation.replace(invars=[before], outvars=[var]))
                    var = before
                outvars.append(var)
            original = self._originals.get(eqn, [eqn])
            is_unchanged = len(original) == 1 + len(following)
            result += original if is_unchanged else [eqn.replace(outvars=outvars), *following]
        return result


def _fits(annotation: JaxprEqn, var: Any) -> bool:
    (named,) = annotation.outvars
    return (
        named.aval == var.aval if name_of(annotation) == _TYPED_NAME else shape(named) == shape(var)
    )
