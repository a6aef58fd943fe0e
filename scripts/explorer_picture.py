"""Take the manual's picture of the explorer.

python scripts/explorer_picture.py docs/figures/explorer.png
"""

import sys
import tempfile
from pathlib import Path

from live_notebook import live_notebook, settled

CELL = """
import lens_arith as la

la.explore(la.load("pilot"), "(3+4)*5=", components=la.Site("mlp_out", 1, positions=4),
           select=la.Site("head", 2, head=0))
"""


def main(path: str) -> None:
    with tempfile.TemporaryDirectory() as folder, live_notebook(Path(folder)) as notebook:
        notebook.page.set_viewport_size({"width": 1200, "height": 1400})
        view = notebook.show(CELL)
        view.locator(".la-attention canvas").wait_for()
        notebook.page.wait_for_timeout(2000)  # circuitsvis animates its first drawing.
        settled(view).screenshot(path=path)


if __name__ == "__main__":
    main(*sys.argv[1:])
