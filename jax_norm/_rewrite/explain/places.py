"""Finds where the user's code has an equation: in which file and line, and in which module."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Literal

from jax_norm._primitive import marker
from jax_norm._region.from_jaxpr import name_of
from jax_norm._rewrite.words import FRAMEWORKS, PLUMBING, files_of, frames_of

# In a stack of names, transforms put brackets around scopes, and Equinox's name only a class.
_NO_MODULE = re.compile(r"\w*\(|\)|eqx\.[\w.]*")


class Place(NamedTuple):
    """Where a jaxpr lies in the model.

    Attributes:
      scopes: The names of the modules around it, as Flax linen and Haiku give them to JAX.
      paths: For a variable that is made of one leaf of the arguments alone, that leaf's path.
      repeats: How often the scans around it run it.
    """

    scopes: tuple[str, ...]
    paths: Mapping[Any, str]
    repeats: int = 1

    def through(self, jaxpr: Any) -> "Place":
        """Returns the place with the paths of the variables that the jaxpr computes too."""
        paths = dict(self.paths)
        for eqn in jaxpr.eqns:
            sources = {paths.get(var) for var in eqn.invars if not isinstance(var, Literal)}
            if len(sources) == 1 and (path := sources.pop()):
                paths.update(dict.fromkeys(eqn.outvars, path))
        return self._replace(paths=paths)

    def inside(self, eqn: JaxprEqn, jaxpr: Any) -> "Place":
        """Returns the place of a jaxpr that the equation calls."""
        args = eqn.invars[name_of(eqn) == "cond" :]
        pairs = zip(jaxpr.invars, args, strict=True) if len(args) == len(jaxpr.invars) else ()
        paths = {inner: path for inner, outer in pairs if (path := self._path_of(outer))}
        length = eqn.params["length"] if name_of(eqn) == "scan" else 1
        repeats = self.repeats * (length if isinstance(length, int) else 1)  # It may be symbolic.
        return Place((*self.scopes, *_scopes_of(eqn)), paths, repeats)

    def module_of(self, eqn: JaxprEqn) -> str:
        """Returns its module's path. Where modules have no names, returns its scale's path."""
        names = eqn.params["region"].array_names if eqn.primitive is marker.primitive else ()
        operands = dict(zip(names, eqn.invars, strict=False))
        parameter = operands.get("scale", operands.get("bias"))
        return "/".join([*self.scopes, *_scopes_of(eqn)]) or self._path_of(parameter)

    def _path_of(self, var: Any) -> str:
        return "" if isinstance(var, Literal) else self.paths.get(var, "")


def line_of(eqn: JaxprEqn) -> tuple[str, int]:
    """Returns the file and line of the user's innermost call that led to it.

    A model that is only stock layers has none, and gets the layer's own line.
    """
    plumbing, frameworks = files_of(PLUMBING), files_of(FRAMEWORKS)
    frames = [f for f in frames_of(eqn) if not f.file_name.startswith(plumbing)]
    users = [f for f in frames if not f.file_name.startswith(frameworks)]
    return next(((frame.file_name, frame.line_num) for frame in users + frames), ("", 0))


def _scopes_of(eqn: JaxprEqn) -> Iterator[str]:
    return filter(None, _NO_MODULE.sub("", str(eqn.source_info.name_stack)).split("/"))
