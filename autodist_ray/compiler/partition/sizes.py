"""Sizes that are known only at run time, as polynomials: `[rows, T, 8]` reshaped to `[-1, 4]` has `2·rows·T` rows."""

from __future__ import annotations

import enum
import functools
import math
from collections import Counter
from typing import Iterable, Mapping, NamedTuple, Sequence, Tuple, Union


class Origin(enum.IntEnum):
    ROWS = enum.auto()
    """The rows that all replicas have of something: at least two of a batch, or any number that the data selects."""
    AXIS = enum.auto()
    """The length of an axis of a tensor."""
    ELEMENT = enum.auto()
    """An element of a tensor of integers."""


class Symbol(NamedTuple):
    origin: Origin
    tensor: int
    """Its number. For the rows of a batch, it is negative and tells the batch's groups apart."""
    place: int = 0


Monomial = Tuple[Symbol, ...]


class Polynomial:
    """It has at least one symbol: arithmetic gives an `int` where they cancel."""

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = terms

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __repr__(self) -> str:
        return f"Polynomial({dict(self.terms)})"

    def __add__(self, other: Size) -> Size:
        return _summed([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: Size) -> Size:
        pairs = ((first, second) for first in self.terms.items() for second in _terms(other).items())
        return _summed((tuple(sorted(a + b)), m * n) for (a, m), (b, n) in pairs)

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__


Size = Union[int, Polynomial]


def of_symbol(symbol: Symbol) -> Polynomial:
    return Polynomial({(symbol,): 1})


def symbols_in(size: Size) -> set[Symbol]:
    return {symbol for monomial in _terms(size) for symbol in monomial}


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def quotient(size: Size, divisor: Size) -> Size | None:
    """None unless it is known to leave no remainder."""
    if divisor == 0:
        return None
    if size == divisor:
        return 1
    if len(_terms(divisor)) != 1:
        return None
    ((factors, scale),) = _terms(divisor).items()
    terms = []
    for monomial, coefficient in _terms(size).items():
        if coefficient % scale or Counter(factors) - Counter(monomial):
            return None
        terms.append((tuple(sorted((Counter(monomial) - Counter(factors)).elements())), coefficient // scale))
    return _summed(terms)


def is_of_batch(symbol: Symbol) -> bool:
    """Whether it counts the rows of a batch, of which there are at least two. A mask may select one, or none."""
    return symbol.origin is Origin.ROWS and symbol.tensor < 0


def is_not_one(size: Size) -> bool:
    """Whether an axis of this length is surely not broadcast."""
    if isinstance(size, int):
        return size != 1
    return all(any(map(is_of_batch, monomial)) for monomial in size.terms) and min(size.terms.values()) > 0


def may_be_minus_one(size: Size) -> bool:
    """For a computed element of a shape, which many ops would then take to mean "whatever is left"."""
    if isinstance(size, int):
        return False
    counts = all(symbol.origin is not Origin.ELEMENT for symbol in symbols_in(size)) and min(size.terms.values()) > 0
    factors = set.intersection(*map(set, size.terms))
    is_multiple = functools.reduce(math.gcd, size.terms.values(), 0) > 1 or any(map(is_of_batch, factors))
    return not (counts or is_multiple)


def estimated(size: Size, rows: Sequence[int], unknown: float) -> float:
    """For a batch whose groups have so many rows. Any other symbol counts as `unknown`."""

    def value_of(symbol: Symbol) -> float:
        return rows[-1 - symbol.tensor] if is_of_batch(symbol) else unknown

    return sum(scale * math.prod(map(value_of, monomial)) for monomial, scale in _terms(size).items())


def largest_scale(size: Size) -> int:
    return max(map(abs, _terms(size).values()), default=0)


def _terms(size: Size) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Polynomial) else {(): int(size)} if size else {}


def _summed(terms: Iterable[tuple[Monomial, int]]) -> Size:
    totals: Counter[Monomial] = Counter()
    for monomial, coefficient in terms:
        totals[monomial] += coefficient
    kept = {monomial: coefficient for monomial, coefficient in totals.items() if coefficient}
    return Polynomial(kept) if any(kept) else kept.get((), 0)
