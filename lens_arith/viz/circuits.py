"""A circuit as a graph."""

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float

from lens_arith.core.results import Result
from lens_arith.viz.style import COLOURS, finish, text

_HALF_BOX = np.array([[0.065], [0.16]])


def _route(
    places: dict[str, tuple[float, float]], sender: str, receiver: str
) -> Float[np.ndarray, "2 point"]:
    """The straightest arc that passes behind no other component, or else the clearest."""
    t = np.linspace(0, 1, 80)
    line = np.outer(places[sender], 1 - t) + np.outer(places[receiver], t)
    others = np.reshape([p for n, p in places.items() if n not in (sender, receiver)], (-1, 2, 1))

    def clearance(arc: np.ndarray) -> float:
        return float((abs(arc - others) / _HALF_BOX).max(1).min(initial=1))

    bends = sorted(np.arange(-10, 11) / 50, key=abs)
    return max((line + np.outer([bend, 0], 4 * t * (1 - t)) for bend in bends), key=clearance)


def circuit_graph(result: Result) -> go.Figure:
    """Components by layer. A line's width is the effect of that direct path."""
    rows: dict[float, list[str]] = {}
    for site in result.components:
        rows.setdefault(site.layer + 0.5 * (site.kind in ("mlp_out", "neuron")), []).append(
            str(site)
        )
    rows[max(rows, default=0) + 0.7] = ["logits"]
    places = {
        name: ((i + 0.5) / len(names) + 0.06 * (-1) ** int(y) * (len(names) == 1), y)
        for y, names in rows.items()
        for i, name in enumerate(names)
    }
    edges = sorted(result.provenance["edges"], key=lambda edge: -abs(edge[2]))[: 2 * len(places)]
    figure = go.Figure()
    for sender, receiver, effect in edges:
        x, y = _route(places, sender, receiver)
        line = {"width": 0.5 + 6 * abs(effect / (edges[0][2] or 1)), "color": COLOURS[effect > 0]}
        figure.add_scatter(x=x, y=y, mode="lines", line=line, opacity=0.55, hoverinfo="skip")
    for name, (across, up) in places.items():
        figure.add_annotation(
            x=across,
            y=up,
            text=text(name),
            showarrow=False,
            bgcolor="white",
            bordercolor="#555",
            borderpad=3,
        )
    figure.update_xaxes(visible=False, range=[0, 1]).update_yaxes(
        title="layer",
        showgrid=False,
        zeroline=False,
        tickvals=sorted({site.layer for site in result.components}),
        range=[min(rows) - 0.3, max(rows) + 0.3],
    )
    title = (
        f"The circuit and its {len(edges)} strongest direct paths (blue helps the answer, orange "
        "hinders it)"
    )
    return finish(figure.update_layout(showlegend=False), title, 200 + 55 * len(rows))
