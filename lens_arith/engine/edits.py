"""What replaces an activation. Where it goes is the `Site`'s business."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lens_arith.engine.batches import Batch, Row
from lens_arith.engine.budget import Budget
from lens_arith.errors import InputError, quoted, warn
from lens_arith.models.runner import Runner
from lens_arith.sites import Site
from lens_arith.storage import digest

Wanted = Mapping[str, Site]
"""The hooks to edit, each with a site on it."""


@dataclass(frozen=True)
class Bound:
    """An edit made ready for one batch."""

    values: Mapping[str, Any]
    """By hook: a tensor that broadcasts to the whole activation, or a function of it."""
    first_change: int = 0
    """In a causal model, the edit changes nothing before this position."""
    source: Tensor | None = None
    """The output of the run that the values came from."""


class Edit(ABC):
    sees_activation = False
    """If so, it must be shown every position."""

    @abstractmethod
    def bind(self, runner: Runner, batch: Batch, wanted: Wanted) -> Bound: ...


class Zero(Edit):
    def bind(self, runner: Runner, batch: Batch, wanted: Wanted) -> Bound:
        return Bound(dict.fromkeys(wanted, torch.zeros((), device=runner.device)))


class Mean(Edit):
    """The reference's mean, over all positions or at each one.

    An attention pattern only makes sense at its own position and length, so its mean is always
    taken that way.
    """

    def __init__(self, reference: Sequence[Row], *, by_position: bool) -> None:
        self.reference, self.by_position = reference, by_position
        self._sums: dict[str, dict[int, Tensor]] = {}
        self._counts: dict[int, int] = defaultdict(int)
        for row in reference:
            self._counts[len(row.ids)] += 1

    def _add_up(self, runner: Runner, wanted: Wanted) -> None:
        """For each hook and length, the sum over the examples of that length."""
        sums: dict[str, dict[int, Any]] = {name: defaultdict(int) for name in wanted}
        stop = max(site.layer for site in wanted.values()) + 1

        def add(batch: Batch) -> dict[str, Tensor]:
            seen, _ = runner.read(batch.tokens, wanted, stop=stop)
            return {name: seen[name].sum(0, dtype=torch.float64) for name in wanted}

        kinds = [site.kind for site in wanted.values()]
        for batch, totals in Budget(runner, self.reference, kinds, None).map(add):
            for name, total in totals.items():
                apart = self.by_position or wanted[name].kind == "pattern"
                sums[name][batch.length] += total if apart else total.sum(0)
        self._sums |= sums

    def bind(self, runner: Runner, batch: Batch, wanted: Wanted) -> Bound:
        if missing := {name: site for name, site in wanted.items() if name not in self._sums}:
            self._add_up(runner, missing)
        return Bound({name: self._mean(name, site, batch).float() for name, site in wanted.items()})

    def _mean(self, name: str, site: Site, batch: Batch) -> Tensor:
        sums, counts, length = self._sums[name], self._counts, batch.length
        if site.kind == "pattern":
            if length not in counts:
                raise _no_reference(batch.rows[0])
            return sums[length] / counts[length]
        if not self.by_position:
            return torch.stack(list(sums.values())).sum(0) / sum(n * k for n, k in counts.items())
        if length > max(counts):
            raise _no_reference(batch.rows[0])
        return torch.stack(
            [
                torch.stack([total[at] for n, total in sums.items() if n > at]).sum(0)
                / sum(k for n, k in counts.items() if n > at)
                for at in range(length)
            ]
        )


class Donated(Edit):
    """Each row's activations come from a run on its own donor, of the same length."""

    def __init__(self, donors: Sequence[list[int]]) -> None:
        self.donors = donors

    def bind(self, runner: Runner, batch: Batch, wanted: Wanted) -> Bound:
        tokens = torch.tensor([self.donors[index] for index in batch.indices])
        differing = (tokens != batch.tokens).any(0).nonzero()
        seen, hidden = runner.read(tokens, wanted)
        first = int(differing[0]) if len(differing) else batch.length
        return Bound(seen, first, hidden[:, -batch.keep :])

    @classmethod
    def resampled(cls, rows: Sequence[Row], reference: Sequence[Row], seed: int) -> "Donated":
        """The donor depends on the seed, the row's text and the reference as a set."""
        pools: dict[tuple[int, int | None], list[list[int]]] = defaultdict(list)
        for ids, prompt_length in sorted({(tuple(r.ids), r.prompt_length) for r in reference}):
            pools[len(ids), prompt_length].append(list(ids))
            pools[len(ids), None].append(list(ids))
        donors, alone = [], []
        for row in rows:
            draw = int(digest([seed, row.example.prompt, row.example.answer]), 16)
            # A donor whose prompt ends at the same place is preferred.
            fitting = pools[len(row.ids), row.prompt_length], pools[len(row.ids), None]
            if not fitting[1]:
                raise _no_reference(row)
            pool = next((pool for pool in fitting if pool and pool != [row.ids]), fitting[1])
            donor = pool[draw % len(pool)]
            if donor == row.ids:
                donor = pool[(draw + 1 + (draw >> 64) % max(1, len(pool) - 1)) % len(pool)]
            donors.append(donor)
            alone += [row] if donor == row.ids else []
        if alone:
            warn(
                f"{len(alone)} of {len(rows)} examples, such as {quoted(alone[0].example.prompt)}, "
                "have no other of their length in the reference, so resampling leaves them as "
                "they are. Pass a larger reference=."
            )
        return cls(donors)


class Function(Edit):
    """A user's `f(activation, examples)`. It sees the hook's whole activation."""

    sees_activation = True

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function = function

    def bind(self, runner: Runner, batch: Batch, wanted: Wanted) -> Bound:
        return Bound(dict.fromkeys(wanted, partial(self._call, batch)))

    def _call(self, batch: Batch, activation: Tensor) -> Tensor:
        edited = self.function(activation.clone(), batch.examples)
        if not isinstance(edited, Tensor) or edited.shape != activation.shape:
            got = list(edited.shape) if isinstance(edited, Tensor) else type(edited).__name__
            raise InputError(
                f"A method must return a tensor of the activation's shape "
                f"{list(activation.shape)}, but returned {got}."
            )
        return edited


def _no_reference(row: Row) -> InputError:
    return InputError(
        f"The reference has no example of the length of {quoted(row.example.prompt)} "
        f"({len(row.ids)} tokens with its answer)."
    )
