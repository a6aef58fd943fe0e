"""A sweep's results as one page, across seeds and models."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pandas as pd

from lens_arith import intervals
from lens_arith.storage import digest, write_text
from lens_arith.sweeps.store import Store
from lens_arith.viz.figures import describe, draw
from lens_arith.viz.page import Section, Table, render

_GRID = ("model", "group", "data", "analysis", "seed")
_MOST_FIGURES = 60


def across_repeats(table: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """The mean of each row's repeats, with an interval from their spread. One run keeps its own."""
    estimates = [name for name in table if name == "value" or f"{name}_low" in table]
    rows = []
    for _, runs in table.groupby(keys, sort=False, dropna=False):
        row = runs.iloc[0].to_dict()
        if len(runs) > 1:
            # Repeats of a trained model vary more than its data's seeds, and so are the unit.
            by = "model" if runs["model"].nunique() > 1 else "seed"
            for name in estimates:
                row |= _pooled(runs.groupby(by)[name].mean(), runs, name).columns(name)
        rows.append(row | {"n": runs["n"].sum(), "runs": len(runs)})
    return pd.DataFrame(rows).drop(columns=["model", "seed", "selectivity"], errors="ignore")


def _pooled(means: pd.Series, runs: pd.DataFrame, name: str) -> intervals.Estimate:
    """Runs that happen to agree do not make the interval narrower than their examples allow."""
    prefix, spread = "" if name == "value" else f"{name}_", intervals.student(means.to_numpy())
    below, above = (
        (runs[prefix + side] - runs[name]).mean() / len(runs) ** 0.5 for side in ("low", "high")
    )
    return intervals.Estimate(
        spread.value, min(spread.low, spread.value + below), max(spread.high, spread.value + above)
    )


def write_report(store: Store, failures: Sequence[str] = ()) -> pd.DataFrame:
    """Returns a count of the finished jobs of each analysis."""
    parts: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    seen, finished = set(), []
    for columns, result in store.finished():
        finished.append(columns)
        origin = result.provenance
        run = digest([columns | {"seed": None}, origin["data"], result.table["value"].tolist()])
        if run not in seen:  # A seed that changed nothing is no repeat.
            seen.add(run)
            point = ", ".join(f"{k} {v}" for k, v in columns.items() if k not in _GRID)
            table = result.table.assign(
                **{key: columns[key] for key in ("model", "group", "data", "seed")}
            )
            parts[columns["analysis"]][point].append((table, result.keys, origin))
    sections, drawn = [], 0
    for name, points in parts.items():
        blocks: list[Any] = []
        for point, runs in points.items():
            _, keys, origin = runs[0]
            table = across_repeats(
                pd.concat([run[0] for run in runs], ignore_index=True), ["group", "data", *keys]
            )
            table = table.rename(columns={"group": "model"})
            table = table[["model", "data", *(c for c in table if c not in ("model", "data"))]]
            title, unit = describe(origin["analysis"], origin["settings"])
            varying = [key for key in ("model", "data") if table[key].nunique() > 1]
            if (drawn := drawn + 1) <= _MOST_FIGURES:
                blocks.append(draw(table, varying + keys, origin["analysis"], title, unit))
            blocks.append(Table(f"{title}: {point}" if point else title, table))
        sections.append(Section(name, blocks))
    total = len(store.index()["jobs"])
    findings = [f"{len(finished):,} of {total:,} jobs are finished."]
    findings.append(
        "Where a row has several runs, from seeds or from repeats of a model, it shows their mean, "
        "and its 95% interval comes from their spread. results.parquet has each run."
    )
    findings += (
        [f"Only the first {_MOST_FIGURES} of {drawn} figures are drawn."]
        if drawn > _MOST_FIGURES
        else []
    )
    findings += [f"Failed: {failure}" for failure in failures]
    write_text(
        store.folder / "report.html",
        render(f"Sweep {store.folder.resolve().name}", findings, sections),
    )
    return (
        pd.DataFrame(finished, columns=["analysis"])
        .value_counts(sort=False)
        .reset_index(name="jobs")
    )
