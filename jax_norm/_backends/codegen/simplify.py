"""Removes steps that change no value, from a program that is about to be printed."""

import functools
from collections.abc import Sequence

from jax_norm._region.program import Builder, Node, Program, without_rules

# In a kernel, each of these gives NaN if any of its arguments is NaN.
_PASS_NAN = ("add", "sub", "mul", "neg", "abs", "max", "min", "exp", "log1p", "narrow", "widen")

_STEPS_SEARCHED = 3  # From a select's branch back to the value that its condition tests.


@functools.lru_cache(maxsize=1024)
def simplified(program: Program) -> Program:
    """Returns a program with the same values, but without their derivative rules."""
    program, builder, new = without_rules(program), Builder(), list[int]()
    for node in program.nodes:
        args = [new[arg] for arg in node.args]
        is_needless = node.op == "select_n" and _only_chooses_a_nan(builder.nodes, *args)
        new.append(args[1] if is_needless else builder.copy(node, args))
    return builder.finish({name: new[number] for name, number in program.results}, program.pairing)


def _only_chooses_a_nan(nodes: Sequence[Node], condition: int, *branches: int) -> bool:
    """Returns whether the condition is `isnan(x)`, and both branches are NaN then.

    `logaddexp` has such a select, and so have softplus, mish and log-sigmoid.
    """
    test = nodes[condition]
    if test.op != "ne" or test.args[0] != test.args[1]:
        return False

    def is_nan(number: int, steps: int) -> bool:
        sources = nodes[number].args if steps and nodes[number].op in _PASS_NAN else ()
        return number == test.args[0] or any(is_nan(arg, steps - 1) for arg in sources)

    return all(is_nan(branch, _STEPS_SEARCHED) for branch in branches)
