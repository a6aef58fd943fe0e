"""The figure that suits a result."""

from collections.abc import Sequence

import pandas as pd
import plotly.graph_objects as go

from lens_arith.results import Result
from lens_arith.viz.charts import heatmap, lines

CONTROLS = {
    "baseline": "best constant",
    "control": "shuffled labels",
    "untrained": "untrained model",
}
_PLACES = ("layer", "head", "neuron", "position")


def describe(analysis: str, settings: dict) -> tuple[str, str]:
    """A title, and what the numbers are."""
    metric, site = str(settings["metric"]).replace("_", " "), settings.get("site") or "components"
    site = site if isinstance(site, str) else ", ".join(site)
    if analysis == "ablate":
        return f"Ablating {site} ({settings['method']})", f"change in {metric}"
    if analysis == "patch":
        return f"Patching {site}", f"share of {metric} restored" if settings[
            "normalize"
        ] else metric
    if analysis == "probe":
        return f"Probing {site} for {settings['label']}", metric
    return metric.capitalize(), metric


def plot(result: Result) -> go.Figure:
    analysis = result.provenance["analysis"]
    title, unit = describe(analysis, result.provenance["settings"])
    title = f"{title}: {result.provenance['model']['name']}"
    return draw(result.table, result.keys, analysis, title, unit)


def draw(
    table: pd.DataFrame, keys: Sequence[str], analysis: str, title: str, unit: str
) -> go.Figure:
    """A heatmap where rows have two coordinates in the model, else points with their intervals."""
    places = [key for key in _PLACES if key in keys]
    others = [key for key in keys if key not in places]
    value = "effect" if analysis == "ablate" else "value"
    if len(places) > 1:
        across = ["position"] if "position" in places else places[1:]
        down = [key for key in places if key not in across]
        return heatmap(
            table, x=across, y=down, facets=others, value=value, title=title, unit=unit,
            diverging=analysis != "probe",
        )  # fmt: skip
    references = {k: v for k, v in CONTROLS.items() if analysis == "probe" and k in table}
    x = places or others[-1:]
    series = [key for key in others if key not in x]
    figure = lines(
        table, x=x, series=series, value=value, references=references, title=title, unit=unit,
        joined=places == ["layer"],
    )  # fmt: skip
    return figure.update_yaxes(rangemode="normal" if analysis == "probe" else "tozero")


def learning_curve(curve: pd.DataFrame) -> list[go.Figure]:
    loss = lines(curve, x=["examples"], value="loss", title="Training loss", unit="loss")
    figures = [loss.update_yaxes(type="log")]
    if scored := [column for column in curve if column.startswith("accuracy")]:
        tidy = curve.melt("examples", scored, "set", "accuracy_")
        tidy["set"] = (
            tidy["set"]
            .str.replace("accuracy_", "")
            .str.replace("_", " ")
            .replace("accuracy", "all")
        )
        title = "Whole answers right on the validation set"
        figures.append(
            lines(
                tidy,
                x=["examples"],
                series=["set"],
                value="accuracy_",
                title=title,
                unit="accuracy",
            )
        )
    return figures
