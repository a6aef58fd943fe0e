"""Attention patterns as plain data, ready to be drawn."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Float

from lens_arith.storage import PathLike, write_text


@dataclass(frozen=True, eq=False)
class AttentionView:
    prompt: str
    tokens: list[str]
    heads: list[tuple[int, int]]
    """The (layer, head) of each pattern."""
    patterns: Float[np.ndarray, "head query key"]
    causal: bool

    def _repr_html_(self) -> str:
        from lens_arith.viz.page import attention_html

        return attention_html(self)

    def save(self, path: PathLike) -> None:
        """Write a page that works offline."""
        from lens_arith.viz.page import attention_page

        write_text(Path(path), attention_page(self))
