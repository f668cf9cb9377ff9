"""Polynomials in numbered unknowns, by which two sizes are known to be always equal."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import TypeAlias

Term: TypeAlias = tuple[tuple[int, ...], int]
"""The sorted numbers of the unknowns that are multiplied together, and their coefficient."""

Polynomial: TypeAlias = frozenset[Term]


def number(value: int) -> Polynomial:
    return _collected([((), value)])


def unknown(name: int) -> Polynomial:
    return frozenset([((name,), 1)])


def is_number(a: Polynomial) -> bool:
    return not any(unknowns for unknowns, _ in a)


def total(a: Polynomial, b: Polynomial) -> Polynomial:
    return _collected([*a, *b])


def difference(a: Polynomial, b: Polynomial) -> Polynomial:
    return total(a, product(b, number(-1)))


def product(a: Polynomial, b: Polynomial) -> Polynomial:
    return _collected((tuple(sorted(x + y)), m * n) for x, m in a for y, n in b)


def quotient(a: Polynomial, b: Polynomial) -> Polynomial | None:
    """None unless `b` is one term, and divides each term of `a`."""
    if len(b) != 1:
        return None
    ((y, n),) = b
    if any(m % n or Counter(y) - Counter(x) for x, m in a):
        return None
    return _collected((tuple((Counter(x) - Counter(y)).elements()), m // n) for x, m in a)


def remainder(a: Polynomial, b: Polynomial) -> Polynomial | None:
    return None if quotient(a, b) is None else number(0)


def _collected(terms: Iterable[Term]) -> Polynomial:
    sums: defaultdict[tuple[int, ...], int] = defaultdict(int)
    for unknowns, coefficient in terms:
        sums[unknowns] += coefficient
    return frozenset(term for term in sums.items() if term[1])
