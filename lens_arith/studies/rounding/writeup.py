"""The rounding study's tables as a report, and in the original study's shape."""

from typing import Any

import pandas as pd

from lens_arith.core.figure import CONTROLS
from lens_arith.studies.report import Report, quote
from lens_arith.studies.rounding.design import Design
from lens_arith.viz.charts import heatmap, lines
from lens_arith.viz.page import Section, Table

_SETS = {"digits_paraphrase": "digits in new sentences", "words": "numbers as words"}
_POOLS = {"mean": "mean of the number's tokens", "last": "last token of the number"}


def _finding(model: str, rows: pd.DataFrame) -> str:
    sentences = [f"{model}, probed at the {_POOLS[rows['pool'].iloc[0]]}."]
    for row in rows.to_dict("records"):
        beats = row["low"] > max(row[f"{name}_high"] for name in CONTROLS if name in row)
        untrained = f", untrained {row['untrained']:.1%}" if "untrained" in row else ""
        sentences.append(
            f"On {_SETS[row['set']]} it is right {quote(row)} of the time at layer {row['layer']} "
            f"(majority {row['baseline']:.1%}, shuffled labels {row['control']:.1%}{untrained})"
            + ("." if beats else ", which is not clearly above those.")
        )
        if beats and row["exit_layer"] < row["layer"]:
            sentences.append(f"Layer {row['exit_layer']} already gives {quote(row, 'exit')}.")
    return " ".join(sentences)


def write_up(design: Design, tables: dict[str, pd.DataFrame], about: str) -> Report:
    target = (
        "a last digit of 5" if design.task == "near-5-digit" else f"a multiple of {design.period}"
    )
    report = Report(
        f"Is the number within {design.near_threshold} of {target}?", about, tables=tables
    )
    report.opening = [
        _finding(str(m), rows) for m, rows in tables["summary"].groupby("model", sort=False)
    ]
    shown = {name: table.replace({"set": _SETS}) for name, table in tables.items()}
    test = shown["layers"].query("split == 'test'").replace({"pool": _POOLS})
    how = (
        f"Probes ({design.solver}) on {design.site} are fitted on {design.train_n:,} sentences "
        f"with digits. Each test set has {design.val_n:,} sentences with other numbers: digits "
        "in new sentences, and words in the training sentences, which shows what transfers from "
        "digits to words. Pooling and layer are chosen on a third set of numbers. Layers count "
        "from 0; bars are 95% intervals."
    )
    by_layer = lines(
        test.rename(columns={"depth": "relative depth"}),
        x=["relative depth"],
        series=["model"],
        facets=["pool", "set"],
        references={k: v for k, v in CONTROLS.items() if k in test},
        title="Test accuracy by layer",
        unit="accuracy",
    )
    blocks = [
        how,
        by_layer,
        Table("At the chosen layer", shown["summary"]),
        Table("Every layer", shown["layers"]),
    ]
    report.sections.append(Section("Accuracy by layer", blocks))
    errors = [
        lines(
            rows.rename(columns={"at": by}),
            x=[str(by)],
            series=["model"],
            facets=["set"],
            title=f"Errors by {by}",
            unit="error rate",
            joined=False,
        ).update_yaxes(rangemode="tozero")
        for by, rows in shown["errors"].groupby("by", sort=False)
    ]
    how = (
        "At the chosen layer, by the distance to the nearest target, and by whether that lies "
        "down (-1) or up (1)."
    )
    report.sections.append(
        Section("Where it goes wrong", [how, *errors, Table("Errors", shown["errors"])])
    )
    maps = [
        heatmap(
            rows.assign(value=rows["value"].clip(lower=0)),
            x=["layer"],
            y=["property"],
            facets=["set"],
            title=str(model),
            unit="accuracy or R²",
            diverging=False,
        ).update_coloraxes(cmin=0, cmax=1)
        for model, rows in shown["encodings"].groupby("model", sort=False)
    ]
    how = (
        "Ridge probes read each digit (accuracy; chance is 0.1), n mod m as a point on a circle "
        "(R²) and the logarithm (R²). The maps show a negative R² as 0; the table has it as it "
        "is, with the controls."
    )
    report.sections.append(
        Section("How the number is held", [how, *maps, Table("Each probe", shown["encodings"])])
    )
    return report


def original_shape(tables: dict[str, pd.DataFrame]) -> dict[str, Any]:
    """Models are numbered in the order given, and layers count from 1."""
    layers, errors = tables["layers"].query("split == 'test'"), tables["errors"]
    shaped: dict[str, Any] = {}
    for number, (model, rows) in enumerate(tables["summary"].groupby("model", sort=False), 1):
        shaped[f"model{number}"] = {}
        for row in rows.to_dict("records"):
            own, wrong = (
                t[(t["model"] == model) & (t["set"] == row["set"])] for t in (layers, errors)
            )
            own = own[own["pool"] == row["pool"]]
            shaped[f"model{number}"][row["set"]] = {
                "acc_per_layer": {str(r["layer"] + 1): r["value"] for r in own.to_dict("records")},
                "best_layer": row["layer"] + 1,
            } | {
                key: {
                    str(r["at"]): [r["value"], r["n"]]
                    for r in wrong.to_dict("records")
                    if r["by"] == by
                }
                for key, by in (("err_by_dist", "distance"), ("err_by_dir", "direction"))
            }
    return shaped
