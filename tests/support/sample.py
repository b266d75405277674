"""Chooses a sample of a test's cases in which each value of each parameter still appears."""

import collections


def each_value_once(items):
    """Returns those of pytest's items, in their order. Of an m by n table, that is max(m, n)."""
    tests = collections.defaultdict(list)
    for item in items:
        tests[item.path, item.originalname, bool(item.get_closest_marker("gpu"))].append(item)
    chosen = {item for cases in tests.values() for item in _cover(cases)}
    return [item for item in items if item in chosen]


def _cover(cases):
    unseen = set().union(*map(_values, cases))
    while True:
        best = max(cases, key=lambda case: len(_values(case) & unseen))
        yield best
        unseen -= _values(best)
        if not unseen:
            return


def _values(case):
    params = case.callspec.params if hasattr(case, "callspec") else {}
    return {(name, id(value)) for name, value in params.items()}
