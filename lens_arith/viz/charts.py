"""Tidy tables as heatmaps and line charts."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from lens_arith.viz.style import COLOURS, GREY, error_bars, finish, text

_DASHES = ["dot", "dash", "dashdot", "longdash", "solid"]
_MOST_MARKERS = 150
_SYMBOLS = ["line-ew-open", "x-thin-open", "circle-open", "square-open", "diamond-open"]


def labels(table: pd.DataFrame, columns: Sequence[str], *, named: bool = False) -> pd.Series:
    """Each row's values in `columns`, as one safe label."""

    def label(row: tuple[Any, ...]) -> str:
        parts = [(c, v) for c, v in zip(columns, row, strict=True) if not pd.isna(v)]
        if named:
            return text(", ".join(str(v) if isinstance(v, str) else f"{c} {v}" for c, v in parts))
        return text(("." if columns[0] == "layer" else " ").join(str(v) for _, v in parts))

    rows = table[list(columns)].itertuples(index=False, name=None)
    return pd.Series([label(row) for row in rows] if columns else "", index=table.index)


def _panels(table: pd.DataFrame, facets: Sequence[str]) -> tuple[go.Figure, list[Any], int]:
    """The figure, each panel's rows and place, and the number of rows of panels."""
    groups = list(table.groupby(labels(table, facets, named=True), sort=False))
    across = 2 if len(groups) == 4 else min(len(groups), 3)
    down = math.ceil(len(groups) / across)
    crowded = across * max(len(name) for name, _ in groups) > 80
    titles = [name.replace(", ", ",<br>", 1) if crowded else name for name, _ in groups]
    figure = make_subplots(
        down,
        across,
        subplot_titles=titles if facets else None,
        shared_yaxes=True,
        horizontal_spacing=0.03,
        vertical_spacing=0.36 / down,
    )
    places = [{"row": i // across + 1, "col": i % across + 1} for i in range(len(groups))]
    return figure, [(rows, place) for (_, rows), place in zip(groups, places, strict=True)], down


def heatmap(
    table: pd.DataFrame,
    *,
    x: Sequence[str],
    y: Sequence[str],
    facets: Sequence[str] = (),
    value: str = "value",
    title: str,
    unit: str,
    diverging: bool = True,
) -> go.Figure:
    figure, panels, down = _panels(table, facets)
    prefix = "" if value == "value" else f"{value}_"
    tallest = 1
    for rows, place in panels:
        cells = rows[[value]].assign(_x=labels(rows, x), _y=labels(rows, y))
        xs, ys = cells["_x"].unique(), cells["_y"].unique()
        sides = rows.reindex(columns=[f"{prefix}low", f"{prefix}high"]).to_numpy(float)
        bounds = [f" (95%: {low:.3g} to {high:.3g})" if low <= high else "" for low, high in sides]
        grid = cells.assign(_bounds=bounds).set_index(["_y", "_x"])
        z, notes = (grid[c].unstack().reindex(index=ys, columns=xs) for c in (value, "_bounds"))
        tallest = max(tallest, len(ys))
        trace = go.Heatmap(
            z=z.to_numpy(float),
            x=list(xs),
            y=list(ys),
            customdata=notes.to_numpy(),
            coloraxis="coloraxis",
            texttemplate="%{z:.2f}" if len(xs) * min(len(panels), 3) <= 20 else None,
            hoverongaps=False,
            xgap=int(len(xs) < 60),
            ygap=1,
            hovertemplate=f"{text('.'.join(y))} %{{y}}, {text('.'.join(x))} %{{x}}<br>%{{z:.3g}}"
            "%{customdata}<extra></extra>",
        )
        figure.add_trace(trace, **place)
    scale = {"colorscale": "RdBu", "cmid": 0} if diverging else {"colorscale": "Blues"}
    bar = {"title": {"text": text(unit), "side": "right"}, "thickness": 12}
    bar |= {"len": 1 / down, "y": 1, "yanchor": "top"}
    figure.update_layout(coloraxis=scale | {"colorbar": bar})
    figure.update_xaxes(type="category", title=text(".".join(x)), showgrid=False)
    figure.update_yaxes(type="category", autorange="reversed", showgrid=False)
    figure.update_yaxes(title=text(".".join(y)), col=1)
    return finish(figure, title, down * (130 + max(170, min(24 * tallest, 700))))


def lines(
    table: pd.DataFrame,
    *,
    x: Sequence[str],
    series: Sequence[str] = (),
    facets: Sequence[str] = (),
    value: str = "value",
    references: Mapping[str, str] | None = None,
    title: str,
    unit: str,
    joined: bool = True,
) -> go.Figure:
    """`references` names further columns, such as a baseline, to draw in thin lines."""
    figure, panels, down = _panels(table, facets)
    numeric = len(x) == 1 and pd.api.types.is_any_real_numeric_dtype(table[x[0]])
    names = list(labels(table, series, named=True).unique())
    shown: set[str] = set()

    def add(rows: pd.DataFrame, column: str, name: str, place: Any, **style: Any) -> None:
        xs = rows[x[0]] if numeric else labels(rows, x) if x else ["all"] * len(rows)
        legend = {
            "legendgroup": name,
            "showlegend": name not in shown and (len(names) > 1 or bool(references)),
        }
        figure.add_trace(go.Scatter(x=xs, y=rows[column], name=name, **legend, **style), **place)
        shown.add(name)

    for panel, place in panels:
        for name, rows in panel.groupby(labels(panel, series, named=True), sort=False):
            colour = COLOURS[names.index(name) % len(COLOURS)]
            mode = "lines+markers" if joined else "markers"
            style = {"mode": mode, "line": {"color": colour}, "error_y": error_bars(rows, value)}
            if joined and len(rows) > _MOST_MARKERS:
                style |= {"mode": "lines", "error_y": None}
            add(rows, value, name or text(unit), place, offsetgroup=f"-{name}", **style)
            for dash, (column, label) in zip(_DASHES, (references or {}).items(), strict=False):
                line = {"color": GREY, "dash": dash, "width": 1.3}
                marker = {"symbol": _SYMBOLS[_DASHES.index(dash)], "size": 9}
                mode = "lines" if joined and len(rows) > 1 else "markers"
                add(
                    rows,
                    column,
                    text(label),
                    place,
                    mode=mode,
                    line=line,
                    marker=marker,
                    legendrank=2000,
                    offsetgroup=f"-{name}",
                )
    figure.update_xaxes(
        title=text(".".join(x).replace("_", " ")), type="linear" if numeric else "category"
    )
    if numeric and pd.api.types.is_integer_dtype(table[x[0]]) and table[x[0]].abs().max() < 20:
        figure.update_xaxes(dtick=1)
    figure.update_yaxes(title=text(unit), col=1)
    figure.update_layout(scattermode="overlay" if joined else "group", scattergap=0.6)
    return finish(figure, title, 60 + 320 * down)


def log_axis(figure: go.Figure, values: pd.Series) -> go.Figure:
    ticks = [m * 10**power for power in range(-3, 10) for m in (1, 2, 5)]
    shown = [tick for tick in ticks if values.min() <= tick <= values.max()]
    return figure.update_xaxes(type="log", tickvals=shown if len(shown) > 1 else None)


def ranking(
    table: pd.DataFrame,
    *,
    y: Sequence[str],
    series: Sequence[str] = (),
    value: str = "value",
    references: Mapping[str, str] | None = None,
    title: str,
    unit: str,
) -> go.Figure:
    """A bar for each row, the first on top."""
    figure, names = go.Figure(), labels(table, y, named=True)
    for name, rows in table.assign(_y=names).groupby(labels(table, series, named=True), sort=False):
        figure.add_bar(
            x=rows[value],
            y=rows["_y"],
            orientation="h",
            name=name or text(unit),
            error_x=error_bars(rows, value),
        )
    for symbol, (column, label) in zip(
        ["line-ns-open", *_SYMBOLS[1:]], (references or {}).items(), strict=False
    ):
        marker = {"symbol": symbol, "color": GREY, "size": 9}
        figure.add_scatter(
            x=table[column], y=names, mode="markers", marker=marker, name=text(label)
        )
    figure.update_xaxes(title=text(unit), rangemode="tozero")
    figure.update_yaxes(type="category", autorange="reversed", automargin=True)
    return finish(figure, title, 200 + 22 * names.nunique())
