"""Time the explorer in a real JupyterLab, from a click or Enter until its result is painted.

    python scripts/benchmark_explorer.py [--only pilot gpt2]

The kernel has one thread. The last column is its mean CPU time, which other work on the machine
changes little. The rest is JupyterLab's server and a browser that draws without a GPU.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import psutil
from live_notebook import Notebook, live_notebook, settled
from playwright.sync_api import Locator

# It runs in the page, so the time has none of Playwright's own.
_TIMED = """(control, text) => new Promise((done) => {
  const root = control.closest(".la-explorer");
  const began = performance.now();
  const observer = new MutationObserver(() => {
    if (root.ariaBusy === "true") return;
    observer.disconnect();
    requestAnimationFrame(() => setTimeout(() => done(performance.now() - began)));
  });
  observer.observe(root, { attributeFilter: ["aria-busy"] });
  if (text === null) return control.click();
  control.value = text;
  control.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter", bubbles: true }));
})"""
Step = Callable[[], float]


def timed(view: Locator, selector: str, text: str | None = None) -> float:
    """Click a control or enter `text` in it, and return the milliseconds until all work is done."""
    return view.locator(selector).evaluate(_TIMED, text)


def clicks(view: Locator, parts: Iterable[str]) -> list[Step]:
    """Each adds to the ablations, so none repeats an earlier state."""
    return [partial(timed, view, f'td[title^="{part}, every token"]') for part in parts]


def entries(view: Locator, field: str, prompts: Iterable[str]) -> list[Step]:
    return [partial(timed, view, f'textarea[name="{field}"]', prompt) for prompt in prompts]


def cpu_seconds() -> float:
    children = psutil.Process().children(recursive=True)
    kernel = next(own for own in children if "ipykernel_launcher" in own.cmdline())
    return sum(kernel.cpu_times()[:2])


def row(view: Locator, model: str, action: str, steps: list[Step]) -> None:
    before = cpu_seconds()
    times = [step() for step in steps]
    cpu = 1000 * (cpu_seconds() - before) / len(steps)
    if error := settled(view).locator(".la-error").inner_text():
        raise SystemExit(error)
    figures = (f"{ms:,.0f} ms" for ms in (statistics.median(times), max(times), cpu))
    print("|", " | ".join([model, action, str(len(steps)), *figures]), "|", flush=True)


def pilot(notebook: Notebook) -> None:
    view = notebook.show('la.explore(la.load("pilot", device="cpu"), "(3+4)*5=")')
    parts = [f"head {layer}.{head}" for layer in range(4) for head in range(4)]
    row(view, "pilot", "A click", clicks(view, [*parts, *(f"MLP {at}" for at in range(4))]))
    timed(view, 'button:text("Reset")')
    prompts = (f"({a}+3)*5=" for a in range(1, 10))
    row(view, "pilot", "A new prompt, with its ablation map", entries(view, "prompt", prompts))
    # They differ in the first operand, so that nearly every token has to be run again.
    seconds = (f"({a}+3)*5=" for a in range(1, 9))
    row(view, "pilot", "A patching map", entries(view, "corrupted", seconds))


def gpt2(notebook: Notebook) -> None:
    prompt = "When Mary and John went to the store, {} gave a drink to"
    notebook.run('model = la.load("openai-community/gpt2", device="cpu")')
    view = notebook.show(f"la.explore(model, {prompt.format('John')!r})")
    parts = ["head 9.9", "head 9.6", "head 10.0", "head 8.6", "head 8.10", "head 7.9", "MLP 0"]
    row(view, "GPT-2", "A click", clicks(view, parts))
    notebook.clear()
    view = notebook.show(f"la.explore(model, {prompt.format('John')!r}, max_new_tokens=1)")
    second = entries(view, "corrupted", [prompt.format("Mary")])
    row(view, "GPT-2", "A patching map, for one answer token", second)


def main() -> None:
    models = {model.__name__: model for model in (pilot, gpt2)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=models, default=models)
    chosen = parser.parse_args().only
    print("| Model | Action | Times | Median | Slowest | Kernel's CPU time |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder, live_notebook(Path(folder)) as notebook:
        notebook.run("import torch\nimport lens_arith as la\ntorch.set_num_threads(1)")
        for name in chosen:
            models[name](notebook)
            notebook.clear()


if __name__ == "__main__":
    main()
