"""The suffix index: what followed these terms, or these differences, in the training sequences."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np
from jaxtyping import Int

from lens_arith.embeddings.corpus import Corpus

# Terms are compared by their remainders, so that any integer fits an array.
_PRIME = 2**62 - 57
_MIX = np.uint64(0x9E3779B97F4A7C15)
_BEFORE_START = -1


def _keys(last: np.ndarray, before: np.ndarray) -> np.ndarray:
    """Sorted by these, places that share their last term stand together, and within them the last two."""
    high, low = ((part.astype(np.uint64) * _MIX) >> np.uint64(32) for part in (last, before))
    return high << np.uint64(32) | low


class SuffixIndex:
    def __init__(self, corpus: Corpus, *, differences: bool, order: Int[np.ndarray, " place"] | None = None) -> None:
        """`order` is that of an index that was saved."""
        self.corpus, self.differences = corpus, differences
        remainders = np.array([value % _PRIME for value in corpus.values], np.int64)[corpus.terms]
        self.firsts = np.zeros(len(remainders) + 1, bool)
        self.firsts[corpus.starts] = True
        if differences:
            remainders = np.where(self.firsts[:-1], _BEFORE_START, np.diff(remainders, prepend=0) % _PRIME)
        self.symbols = remainders
        if order is None:
            # A place is the last term of a context: one that has a next term, in a training sequence.
            (order,) = np.nonzero(~self.firsts[1:] & ~corpus.held_out[corpus.owners])
            order = order[np.argsort(_keys(remainders[order], remainders[order - 1]))].astype(np.int32)
        self.order, self.keys = order, _keys(remainders[order], remainders[order - 1])
        self._after_one = lru_cache(maxsize=4096)(self._followers_of_one)

    def _between(self, low: np.uint64, high: np.uint64) -> np.ndarray:
        return self.order[np.searchsorted(self.keys, low) : np.searchsorted(self.keys, high, "right")]

    def _followers(self, places: np.ndarray) -> Counter[int]:
        """The commonest next terms, or next differences."""
        values, terms = self.corpus.values, self.corpus.terms
        _, first, counts = np.unique(self.symbols[places + 1], return_index=True, return_counts=True)
        found: Counter[int] = Counter()
        for i in np.argsort(-counts, kind="stable")[:20]:
            at = places[first[i]]
            found[values[terms[at + 1]] - values[terms[at]] * self.differences] = int(counts[i])
        return found

    def _followers_of_one(self, symbol: int) -> Counter[int]:
        key = _keys(np.array([symbol]), np.array([0]))[0]
        places = self._between(key, key | np.uint64(2**32 - 1))
        return self._followers(places[self.symbols[places] == symbol])

    def matches(self, terms: Sequence[int], longest: int) -> list[tuple[list[int], Counter[int]]]:
        """For each matching suffix, shortest first: it, and how often each next term followed."""
        context = ([b - a for a, b in pairwise(terms)] if self.differences else list(terms))[-longest:]
        symbols = np.array([value % _PRIME for value in reversed(context)], np.int64)
        found = [self._after_one(int(symbols[0]))] if context else []
        if len(context) > 1:
            key = _keys(symbols[:1], symbols[1:2])[0]
            places = self._between(key, key)
            places = places[self.symbols[places] == symbols[0]]
            for back in range(1, len(context)):
                places = places[~self.firsts[places - back + 1] & (self.symbols[places - back] == symbols[back])]
                if not len(places):
                    break
                found.append(self._followers(places))
        shift = terms[-1] * self.differences
        return [
            (context[-length:], Counter({value + shift: n for value, n in votes.items()}))
            for length, votes in enumerate(found, 1)
            if votes
        ]
