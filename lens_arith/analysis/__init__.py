"""The analyses, grouped by the question that they answer, and the parts to write your own from."""

from lens_arith.core.artifacts import Probe, Subspace
from lens_arith.core.encodings import Encoding
from lens_arith.core.figure import Figure
from lens_arith.core.graph import Graph
from lens_arith.core.registry import analysis
from lens_arith.engine.cells import Target
from lens_arith.engine.edits import Bound, Mean
from lens_arith.engine.experiment import Experiment
from lens_arith.engine.fit import Learnable

__all__ = [
    "Bound",
    "Encoding",
    "Experiment",
    "Figure",
    "Graph",
    "Learnable",
    "Mean",
    "Probe",
    "Subspace",
    "Target",
    "analysis",
]
