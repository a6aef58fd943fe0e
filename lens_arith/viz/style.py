"""What all figures share."""

import html
from typing import Any

import pandas as pd
import plotly.graph_objects as go

# Okabe and Ito's colours, which readers with colour blindness can tell apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999933"]
GREY = "#777777"


def text(value: Any) -> str:
    """A label that plotly will not read as markup."""
    return html.escape(str(value), quote=False)


def error_bars(rows: pd.DataFrame, column: str) -> dict[str, Any] | None:
    prefix = "" if column == "value" else f"{column}_"
    if f"{prefix}low" not in rows:
        return None
    above, below = rows[f"{prefix}high"] - rows[column], rows[column] - rows[f"{prefix}low"]
    return {"array": above, "arrayminus": below, "thickness": 1, "width": 2}


def finish(figure: go.Figure, title: str, height: int = 380) -> go.Figure:
    wrapped = any("<br>" in (note.text or "") for note in figure.layout.annotations)
    return figure.update_layout(
        template="plotly_white",
        title={"text": text(title), "font": {"size": 15}, "x": 0.01},
        font={"family": "system-ui, sans-serif", "size": 12},
        colorway=COLOURS,
        height=height,
        margin={"l": 60, "r": 20, "t": 110 if wrapped else 70, "b": 50},
    ).update_annotations(font_size=13)
