"""The values of `la.patch` for one pair, for every cell of the map."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from lens_arith.analysis.causal.pairs import paired_rows
from lens_arith.core.errors import InputError, quoted
from lens_arith.core.sites import Site
from lens_arith.engine.batches import Batch, Row
from lens_arith.engine.budget import Budget
from lens_arith.engine.cells import Target, writes_of
from lens_arith.engine.edits import Donated
from lens_arith.engine.metrics import Metric
from lens_arith.engine.passes import Passes
from lens_arith.explorer.choices import Spot
from lens_arith.explorer.slow import SlowWork
from lens_arith.models.runner import Runner


class Patching(SlowWork):
    """`la.patch` cannot pause, and would run both prompts again for each piece of the map."""

    doing = "Patching"

    def __init__(
        self, runner: Runner, parts: Sequence[Site], clean: Row, corrupted: Row, tokens_a_step: int
    ) -> None:
        self.clean, self.corrupted = clean.example, corrupted.example
        if clean.prompt_length != corrupted.prompt_length:
            raise InputError(
                f"Patching goes token by token, but {quoted(self.clean.prompt)} has "
                f"{clean.prompt_length} tokens and {quoted(self.corrupted.prompt)} has "
                f"{corrupted.prompt_length}."
            )
        # Two answers can be set against each other only if they differ, and fill the same tokens.
        rival = len(clean.targets) == len(corrupted.targets) and clean.targets != corrupted.targets
        self.metric = "logit_diff" if rival else "log_prob"
        answers = [self.clean.answer, self.corrupted.answer][: 1 + rival]
        pairs = paired_rows(
            runner, [self.clean] * len(answers), [self.corrupted] * len(answers), answers
        )
        metric = Metric("log_prob")
        if rival and pairs[0][0].ids == pairs[1][0].ids:
            pairs, metric = pairs[:1], Metric("logit_diff", rivals={0: corrupted.targets})
        rows, edit = [row for row, _ in pairs], Donated([donor.ids for _, donor in pairs])

        tokens = [None, *range(len(clean.ids))]
        self.values: dict[Spot, float] = {}
        self._spots = [(part, at) for part in range(len(parts)) for at in tokens]
        sites = [replace(parts[part], positions=at) for part, at in self._spots]
        cells = [writes_of(runner, [Target(site, edit)]) for site in sites]
        batch = Batch(rows, list(range(len(rows))))
        self._passes = passes = Passes(runner, batch, cells, metric, not runner.plain)
        self._tokens = Budget(runner, rows, [*{part.kind for part in parts}, "past"], None).tokens
        if runner.device.type == "cpu":
            self._tokens = min(self._tokens, tokens_a_step)

        (self._baseline,) = self._scores(passes.unedited[1])
        self._gap = self._scores(passes.editor.bound[edit].source)[0] - self._baseline
        if abs(self._gap) <= 1e-6 * max(1, abs(self._baseline)):
            raise InputError(
                f"The model gives {quoted(str(self.clean.answer))} the same probability after both "
                "prompts, so patching has nothing to restore. Choose one with another answer."
            )

    def _scores(self, hidden: Tensor | None) -> list[float]:
        assert hidden is not None
        scores = self._passes.score(hidden).cpu().double().view(-1, len(self._passes.batch))
        return (scores[:, 0] - scores[:, 1:].sum(1)).tolist()

    def steps(self) -> Iterator[float]:
        stacks = self._passes.stacks(self._tokens)
        changing = {cell for stack in stacks for cell in stack.cells}
        self.values |= {spot: 0.0 for cell, spot in enumerate(self._spots) if cell not in changing}
        for done, stack in enumerate(stacks, 1):
            with self._passes.runner.inference():
                scores = self._scores(self._passes.edited(stack))
            for cell, score in zip(stack.cells, scores, strict=True):
                self.values[self._spots[cell]] = (score - self._baseline) / self._gap
            yield done / len(stacks)
