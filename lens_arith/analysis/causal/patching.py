"""Put a clean run's activations into a corrupted run, and see what comes back."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from lens_arith.analysis.causal.pairs import (
    Pair,
    choices_of,
    clean_answers,
    from_probabilities,
    logit_difference,
    of_both_answers,
    paired_rows,
)
from lens_arith.core import arguments
from lens_arith.core.errors import InputError, check_choice, quoted
from lens_arith.core.examples import Examples, as_examples, data_hash
from lens_arith.core.figure import Figure
from lens_arith.core.intervals import UNDECLARED
from lens_arith.core.options import OPTIONS, site_kinds
from lens_arith.core.registry import analysis
from lens_arith.core.results import Result
from lens_arith.core.sites import Positions, Site, as_positions
from lens_arith.core.summaries import Phrases
from lens_arith.core.wording import components, edited, quote
from lens_arith.engine.batches import Row, check_positions
from lens_arith.engine.cells import Cell
from lens_arith.engine.choices import CONTRASTS
from lens_arith.engine.edits import Donated
from lens_arith.engine.experiment import Experiment, check_prompts
from lens_arith.engine.labels import By, by_token
from lens_arith.engine.metrics import NAMES, Measure, Metric, scale_of
from lens_arith.engine.paths import SENDERS, Paths
from lens_arith.engine.selection import Indices, Selection
from lens_arith.engine.summary import plain_mean, recovered
from lens_arith.models.runner import Runner

_CHECKED = 10


def _receiver(name: str, value: Any) -> str | list[Site]:
    return str(value) if isinstance(value, str) else OPTIONS["keep"].convert(name, value)


def _doing(settings: Mapping[str, Any], one: str = "") -> str:
    """What is done to `one` component, or else to all that the call names."""
    what = edited(settings, one)
    if receivers := settings.get("receiver"):
        what = f"the direct path from {what} to {components(receivers)}"
    return f"{'Gradient-patching' if settings.get('gradient_steps') else 'Patching'} {what}"


def _sentence(result: Result) -> str:
    say = Phrases(result)
    row = say.top("effect", signed=True)
    doing, most = _doing(say.settings, say.place(row)), "most" * (len(say.table) > 1)
    if say.settings["normalize"]:
        exact = f" Patched exactly, it is {row['exact']:.1%}." if "exact" in row else ""
        return (
            f"{doing} {'matters most: it ' * bool(most)}restores {quote(row)} of the gap in "
            f"{say.metric} between the corrupted and the clean run{say.group(row)}.{exact}"
            f"{say.doubt(row)}{say.ties(row)}"
        )
    exact = f" Patched exactly, it is {say.number(row['exact'])}." if "exact" in row else ""
    return (
        f"{doing} moves {say.metric}{say.group(row)}{f' {most}' * bool(most)}, to {say.quote(row)}"
        f"{say.against(row, baseline='in the corrupted run', clean='in the clean run')}.{exact}"
        f"{say.doubt(row)}{say.ties(row)}"
    )


@analysis(
    figure=Figure(
        _doing,
        lambda settings: "share of {metric} restored" if settings["normalize"] else "{metric}",
        sentence=_sentence,
    ),
    site=site_kinds,
    normalize=arguments.flag,
    receiver=_receiver,
    gradient_steps=arguments.count,
)
def patch(
    model: Any,
    clean: Examples,
    corrupted: Examples,
    *,
    site: str | Sequence[str] | None = None,
    layers: Indices = None,
    heads: Indices = None,
    neurons: Indices = None,
    components: Sequence[Site] | None = None,
    keep: Sequence[Site] | None = None,
    positions: Positions = None,
    per_position: bool = False,
    metric: Measure = "logit_diff",
    target: Sequence[str] | None = None,
    normalize: bool = True,
    receiver: Site | Sequence[Site] | str | None = None,
    gradient_steps: int | None = None,
    by: By = None,
    batch_size: int | None = None,
) -> Result:
    """Put each component's clean activation into the corrupted run, and see what comes back.

    Args:
        site: A kind of component, or a list of kinds. Each component is patched alone. The default
            is "head".
        metric: "logit_diff" is log p(clean answer) - log p(corrupted answer). "accuracy",
            "log_prob", "kl" and a function, as for `ablate`, score the clean answer alone.
            "prob_diff" is the gap between the two probabilities. A clean example's own wrong
            answers stand in for the corrupted one. A formula or a function that names `p_clean`,
            `p_corrupted`, `p_clean_before` or `p_corrupted_before` gets the two answers'
            probabilities, with the patch and before it.
        normalize: Rescale so that the corrupted run is 0, and the clean run 1.
        receiver: `Site`s, or "logits". Only the direct path from each component to it is patched.
        gradient_steps: 1 estimates every row from one gradient, and more integrate it. The largest
            estimates are then patched exactly too, in the column `exact`.

    Returns:
        A result with a row for each component. `value` is the metric with the patch, `baseline` the
        corrupted run's, and `clean` the clean run's.

    Example:
        >>> clean, corrupted = la.tasks.arithmetic_pairs(10)
        >>> result = la.patch(la.load("pilot"), clean, corrupted, site="resid_pre", layers=0)
        >>> result.table["value"].round(3).tolist()
        [1.0]
    """
    selection = Selection(site, layers, heads, neurons, components, keep, positions, per_position)
    of_both = of_both_answers(metric)
    if not (of_both or callable(metric)):
        check_choice("metric", metric, NAMES)
    sources, receivers = as_examples(clean), as_examples(corrupted)
    per_token = bool(by_token(sources + receivers, by))
    if (of_both or metric in CONTRASTS) and per_token:
        raise InputError(
            'Two answers have no tokens in common: use metric="log_prob" with by="answer_token".'
        )
    answers = clean_answers(sources, receivers, target)
    receivers = [
        replace(r, labels={**s.labels, **r.labels}) for s, r in zip(sources, receivers, strict=True)
    ]
    run = Experiment(model, receivers, by=by, batch_size=batch_size)
    runner = run.runner
    check_prompts(runner, sources, [e for e in sources if e.answer is not None])
    several = [
        choices_of(s, r, a, target is None)
        for s, r, a in zip(sources, receivers, answers, strict=True)
    ]
    # One answer against one other may differ in any number of tokens, and takes two runs.
    twice = bool(of_both) or (
        metric == "logit_diff"
        and all(len(own["wrong_answers"]) < 2 and not own["other_answers"] for own in several)
    )
    if not (callable(metric) or metric in CONTRASTS):
        several = [own | {"wrong_answers": ()} for own in several]
    wanted = paired_rows(runner, sources, receivers, answers, () if twice else several)
    wrong = [
        next(iter(own["wrong_answers"]), r.answer)
        for own, r in zip(several, receivers, strict=True)
    ]
    rivals = paired_rows(runner, sources, receivers, wrong) if twice else []
    rows, placeholder = [row for row, _ in wanted + rivals], Donated([])
    keys, cells = zip(*selection.cells(runner, rows, placeholder), strict=True)
    _check_spans(wanted, rows, cells)

    receiving = _receiving(runner, receiver)
    if gradient_steps is not None and (by is not None or of_both):
        raise InputError("gradient_steps does not go with by=, or with a metric of probabilities.")
    # One corrupted prompt may serve many clean ones, so it is the pair that can be a repeat.
    units = [(r.example.prompt, donor.example.prompt, r.example.answer) for r, donor in wanted]
    scale = UNDECLARED if isinstance(metric, str) and of_both else scale_of(metric)
    paired, summarise = run.on(rows[: len(wanted)]), recovered if normalize else plain_mean

    def measure(chosen: Sequence[int], steps: int | None) -> Result:
        sweep = partial(_sweep_pairs, run, [cells[i] for i in chosen], receiving, steps)
        if of_both:
            scores = from_probabilities(of_both, wanted, rivals, sweep)
        elif twice:
            scores = logit_difference(wanted, rivals, len(chosen), sweep)
        else:
            scores = sweep(wanted, Metric(metric, per_token))
        beside, own = {"baseline": scores[-2], "clean": scores[-1]}, [keys[i] for i in chosen]
        return paired.tabulate(own, scores[:-2], scale, beside, summarise, units)

    result = measure(range(len(cells)), gradient_steps)
    if gradient_steps:
        top = list(result.table["effect"].abs().nlargest(_CHECKED).index)
        _add_agreement(result, measure(top, None).table.set_axis(top))
    result.provenance["data"] = data_hash(receivers)
    return result.noting(site=selection.kinds, receiver=receiving or [])


def _receiving(runner: Runner, receiver: Any) -> list[Site] | None:
    if receiver is None:
        return None
    if receiver == "logits":
        return [Site("resid_post", runner.n_layers - 1)]
    sites = receiver if isinstance(receiver, list) else [receiver]
    if not sites or not all(isinstance(site, Site) and site.kind not in SENDERS for site in sites):
        raise InputError(
            'receiver must be "logits", or sites that read the stream: la.Site("q", 2, head=1).'
        )
    return sites


def _add_agreement(result: Result, exact: pd.DataFrame) -> None:
    for own, name in ("value", "exact"), ("low", "exact_low"), ("high", "exact_high"):
        result.table[name] = exact[own]
    estimated = result.table.loc[exact.index, "effect"]
    result.provenance["agreement"] = {
        "rows": len(exact),
        "same_sign": float((np.sign(estimated) == np.sign(exact["effect"])).mean()),
        "largest_error": float((estimated - exact["effect"]).abs().max()),
    }


def _check_spans(pairs: Sequence[Pair], rows: Sequence[Row], cells: Sequence[Cell]) -> None:
    named = {p for cell in cells for t in cell for p in as_positions(t.site.positions) or ()}
    check_positions(rows, sorted(named, key=str))
    for span in sorted(p for p in named if isinstance(p, str)):
        for row, donor in pairs:
            if span in donor.example.spans and row.positions(span) != donor.positions(span):
                raise InputError(
                    f"Span {span!r} is at other tokens in {quoted(donor.example.prompt)} than in "
                    f"{quoted(row.example.prompt)}. Patch by token index instead."
                )


def _sweep_pairs(
    run: Experiment,
    cells: Sequence[Cell],
    receivers: list[Site] | None,
    steps: int | None,
    pairs: Sequence[Pair],
    metric: Metric,
) -> np.ndarray:
    """Each cell's scores, then the corrupted run's, then the clean run's."""
    edit = Donated([donor.ids for _, donor in pairs])

    def first_difference(index: int) -> int:
        row, donor = pairs[index]
        return next((at for at, token in enumerate(row.ids) if token != donor.ids[at]), 0)

    own = [[target._replace(edit=edit) for target in cell] for cell in cells]
    run = run.on([row for row, _ in pairs])
    if steps:
        scores = run.gradients(own, edit, metric, steps, receivers)
    else:
        own = Paths(run.runner, edit, own, receivers).cells if receivers else own
        scores = run.sweep(own, metric, first_difference)
    return np.concatenate([scores.edited, scores.baseline[None], scores.source[None]])
