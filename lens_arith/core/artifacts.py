"""What an analysis learns: frozen objects that are saved with its result, as plain numbers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float, Shaped

from lens_arith.core.encodings import Encoding, frozen
from lens_arith.core.errors import InputError
from lens_arith.core.sites import Site

if TYPE_CHECKING:
    from torch import Tensor


def _site(site: Any) -> Any:
    return Site(**site) if isinstance(site, dict) else site


@dataclass(frozen=True, eq=False)
class Probe:
    """A linear map from activations to a label.

    Attributes:
        site: Where the activations were read.
        weights: A row for each class or quantity, or a single one.
        bias: What is added to each row's sum.
        classes: The label's values, or None for a quantity.
        base: For digits: their base. The rows are then each digit's cosine and sine, units first.

    Example:
        >>> model, test = la.load("pilot"), la.tasks.arithmetic(20)
        >>> train = la.tasks.arithmetic(60, split="train")
        >>> where = {"layers": 0, "positions": "equals"}
        >>> probe = la.probe(model, train, test, label="depth", **where).artifacts[0]
        >>> probe.predict(la.activations(model, test, **where)[:, 0]).shape
        (20,)
    """

    site: Site
    weights: Float[np.ndarray, "*label feature"]
    bias: Float[np.ndarray, "*label"]
    classes: Shaped[np.ndarray, " label"] | None = None
    base: int | None = None

    def __post_init__(self) -> None:
        classes = None if self.classes is None else frozen(self.classes)
        vars(self).update(site=_site(self.site), classes=classes)
        vars(self).update(weights=frozen(self.weights, float), bias=frozen(self.bias, float))

    def estimator(self) -> Any:
        """The same map for scikit-learn.

        Returns:
            A fitted `LogisticRegression` or `Ridge`.
        """
        from lens_arith.core.linear import estimator

        arrays = {"coef_": self.weights, "intercept_": self.bias, "classes_": self.classes}
        return estimator({name: a.copy() for name, a in arrays.items() if a is not None})

    def predict(self, activations: Any) -> Shaped[np.ndarray, "sample ..."]:
        """Read the label.

        Args:
            activations: An array or a tensor, with a row for each sample.

        Returns:
            Each sample's class, quantity or number.
        """
        read = self.estimator().predict(np.asarray(activations))
        if self.base is None:
            return read
        turns = np.arctan2(read[:, 1::2], read[:, ::2]) / (2 * np.pi)
        digits = np.rint(turns * self.base).astype(np.int64) % self.base
        return digits @ self.base ** np.arange(digits.shape[1])


@dataclass(frozen=True, eq=False)
class Subspace:
    """Some directions of a site. As the `method` of `la.ablate`, it sets them to zero.

    Attributes:
        site: Where it was learned.
        basis: Orthonormal columns.

    Example:
        >>> import numpy as np
        >>> from lens_arith.analysis import Subspace
        >>> first = Subspace(la.Site("resid_post", 1), np.eye(128)[:, :4])
        >>> model, test = la.load("pilot"), la.tasks.arithmetic(20)
        >>> len(la.ablate(model, test, components=[first.site], method=first).table)
        1
    """

    site: Site
    basis: Float[np.ndarray, "d rank"]

    def __post_init__(self) -> None:
        basis = frozen(self.basis, np.float32)
        if basis.ndim != 2 or not np.allclose(basis.T @ basis, np.eye(basis.shape[1]), atol=1e-3):
            raise InputError("A subspace's basis must be a matrix with orthonormal columns.")
        vars(self).update(site=_site(self.site), basis=basis)

    def __call__(self, activation: "Float[Tensor, '... d']", examples: Any = None) -> "Tensor":
        if activation.shape[-1] != len(self.basis):
            raise InputError(
                f"The subspace is of {self.site}, which has {len(self.basis)} dimensions, and "
                f"this site has {activation.shape[-1]}."
            )
        basis = activation.float().new_tensor(self.basis)
        return activation - (activation.float() @ basis @ basis.T).to(activation)


class Edge(NamedTuple):
    sender: Site
    receiver: Site | str
    """A component, or "logits"."""
    effect: float


@dataclass(frozen=True, repr=False)
class Graph:
    """A circuit. It iterates over its nodes, so it can be passed as `keep=` or `components=`.

    Attributes:
        nodes: The components, each whole or at one position.
        edges: Each has a `sender`, a `receiver` (a site, or "logits") and an `effect`, which is
            below 0 if the edge helps the answer. The embedding is `Site("resid_pre", 0)`. Between
            nodes, the effect is the change in log probability when that direct path alone carries
            another prompt's values.
        by_edge: The edges are the circuit, to be run with `site="edge"`. They then end at a head's
            "q", "k" or "v", and their effects are estimates of cutting each alone.
        group: How many heads share each "k" and "v".

    Example:
        >>> from lens_arith.analysis import Graph
        >>> graph = Graph([la.Site("mlp_out", 0)], [])
        >>> model, test = la.load("pilot"), la.tasks.arithmetic(20)
        >>> len(la.ablate(model, test, site="mlp_out", keep=graph).table)
        1
    """

    nodes: Sequence[Site]
    edges: Sequence[Edge]
    by_edge: bool = False
    group: int = 1

    def __post_init__(self) -> None:
        edges = tuple(Edge(_site(a), _site(b), effect) for a, b, effect in self.edges)
        vars(self).update(nodes=tuple(map(_site, self.nodes)), edges=edges)

    def __iter__(self) -> Iterator[Site]:
        return iter(self.nodes)

    def __repr__(self) -> str:
        return f"Graph of {len(self.nodes):,} nodes and {len(self.edges):,} edges"

    def links(self) -> Iterator[tuple[Site, Site | str, Edge]]:
        """Say which nodes the edges join.

        Returns:
            Each edge, after its sender and the node that it feeds. An edge into keys or values
            comes once for each of the circuit's heads that can read them.

        Example:
            >>> from lens_arith.analysis import Graph
            >>> embed, head = la.Site("resid_pre", 0), la.Site("head", 1, head=2)
            >>> graph = Graph([head], [(embed, la.Site("v", 1, head=2), -1.0)], by_edge=True)
            >>> [str(node) for _, node, _ in graph.links()]
            ['head 1.2']
        """
        heads = [node for node in self.nodes if node.kind == "head"]
        for edge in self.edges:
            end = edge.receiver
            if isinstance(end, str) or end.kind not in ("q", "k", "v"):
                yield edge.sender, end, edge
                continue
            size = 1 if end.kind == "q" else self.group
            readers = [
                node
                for node in heads
                if (node.layer, (node.head or 0) // size) == (end.layer, end.head)
                and (node.positions == end.positions or (end.kind != "q" and _sees(node, end)))
            ]
            unused = replace(end, kind="head", head=(end.head or 0) * size)
            yield from ((edge.sender, node, edge) for node in readers or [unused])

    def to_networkx(self) -> Any:
        """Export it, for graph algorithms or other layouts.

        Returns:
            A `networkx.MultiDiGraph`. Its nodes have names such as "head 2.1 @ 7", and the
            attributes `kind`, `layer`, `head`, `neuron` and `position` where they apply. Its edges
            have `effect`, and `input` if they end at "q", "k" or "v".

        Example:
            >>> from lens_arith.analysis import Graph
            >>> mlp = la.Site("mlp_out", 3, positions=-1)
            >>> list(Graph([mlp], [(mlp, "logits", -2.0)]).to_networkx().edges(data="effect"))
            [('mlp_out 3 @ -1', 'logits', -2.0)]
        """
        import networkx

        graph = networkx.MultiDiGraph()

        def add(site: Site | str) -> str:
            if isinstance(site, str):
                graph.add_node(site, kind=site)
                return site
            at = ", ".join(map(str, site.positions or ())) or None
            facts = vars(site) | {"positions": None, "position": at}
            embeds = site.kind == "resid_pre"
            name = ("embed" if embeds else str(site)) + (f" @ {at}" if at else "")
            facts = {"kind": "embed", "position": at} if embeds else facts
            graph.add_node(name, **{k: v for k, v in facts.items() if v is not None})
            return name

        for node in self.nodes:
            add(node)
        for sender, node, (_, end, effect) in self.links():
            port = {"input": end.kind} if isinstance(end, Site) and end != node else {}
            graph.add_edge(add(sender), add(node), effect=effect, **port)
        return graph


def _sees(query: Site, key: Site) -> bool:
    """Only token indices say which comes first."""
    (a, *_), (b, *_) = (tuple(site.positions or [None]) for site in (query, key))  # type: ignore[arg-type]
    return not (isinstance(a, int) and isinstance(b, int) and a * b >= 0) or a >= b


Artifact = Probe | Subspace | Encoding | Graph
KINDS: dict[str, type[Artifact]] = {
    "probe": Probe,
    "subspace": Subspace,
    "encoding": Encoding,
    "graph": Graph,
}
