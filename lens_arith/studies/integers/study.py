"""Make the vectors, test them, and write it up."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lens_arith.core.errors import InputError, warn
from lens_arith.core.storage import read_stamped, revision
from lens_arith.embeddings import methods
from lens_arith.embeddings.completion import BASELINE
from lens_arith.embeddings.corpus import Corpus
from lens_arith.embeddings.methods import Method
from lens_arith.embeddings.oeis import CREDIT
from lens_arith.embeddings.vectors import MODEL, Embeddings
from lens_arith.studies.integers import uses
from lens_arith.studies.integers.properties import FEATURES, PROPERTIES, TEST, probe_properties
from lens_arith.studies.report import Report, listed, quote
from lens_arith.viz import integers as pictures
from lens_arith.viz.charts import heatmap, lines
from lens_arith.viz.figures import learning_curve
from lens_arith.viz.page import Section, Table

SCORES = "scores.json"
_HEADLINE = ("even", "divisible by 3", "divisible by 4", "prime", "prime, among odd")
_KEYWORDS = ("prime", "triangle", "partitions", "decimal expansion", "recurrence", "multiples")


def embed(
    method: Method,
    corpus: Corpus,
    workspace: Callable[[], Path],
    device: Callable[[], str],
) -> Embeddings:
    """`workspace` gives a language model its folder, and is asked once nothing can be refused."""
    began, about = time.perf_counter(), dict[str, Any](settings=method.used(), corpus=corpus.origin)
    folder = Path()
    if method.method in methods.NEURAL:
        from lens_arith.embeddings import neural

        vocabulary = method.vocabulary(corpus)
        model = neural.untrained(method.method, vocabulary, method.dim, method.seed, device())
        folder = workspace()
        trainer = neural.train(model, corpus, vocabulary, method.steps, method.seed, folder / MODEL)
        table = methods.Table(
            vocabulary,
            model.weights()["embedding"][: len(vocabulary.tokens)].detach().cpu().numpy(),
        )
        about |= {"seconds": trainer.seconds, "curve": trainer.curve}
    else:
        makers: dict[str, Callable[[], methods.Table]] = {
            "lsa": lambda: methods.lsa(method, corpus),
            "model": lambda: methods.from_model(method, corpus, device()),
            "file": lambda: methods.from_file(Path(str(method.vectors))),
        }
        table = makers.get(method.method, lambda: methods.word2vec(method, corpus))()
        about["seconds"] = time.perf_counter() - began
    return Embeddings.of(folder, table, corpus, about)


def examine(vectors: Embeddings, completions: int, seed: int) -> Report:
    corpus, name = vectors._corpus, name_of(vectors.about)
    credit = CREDIT if corpus.ids[0].startswith("A") and corpus.ids[0][1:].isdigit() else ""
    settings = ", ".join(f"{k} {v}" for k, v in vectors.about["settings"].items() if v is not None)
    report = Report(f"Integer vectors from {name}", f"Settings: {settings}. {credit}")
    covered = np.array([value in vectors._rows for value in corpus.values])
    report.opening.append(
        f"The corpus is {corpus.origin}: {len(corpus):,} sequences, {corpus.held_out.sum():,} of "
        f"them held out. {len(vectors):,} integers have a vector of their own, and cover "
        f"{covered[corpus.terms].mean():.1%} of its {len(corpus.terms):,} terms. Making the "
        f"vectors took {vectors.about['seconds']:.0f} seconds."
    )
    counts = {
        v: int(n)
        for v, n, own in zip(corpus.values, corpus.counts, covered, strict=True)
        if own or 0 < v <= TEST[-1]
    }
    _properties(report, vectors, probe_properties(vectors, counts, seed))
    if questions := uses.held_out_questions(corpus, completions, seed):
        _completion(report, uses.score_completions(vectors, questions))
    report.tables["sets"] = uses.grow_sets(vectors, 10)
    how = (
        "The ten nearest neighbours of five members of a set, and the share of them that belong "
        "to it."
    )
    report.sections.append(
        Section("Growing a set", [how, Table("Precision at 10", report.tables["sets"], open=True)])
    )
    tasks = {word: uses.keyword_labels(corpus, word) for word in _KEYWORDS if any(corpus.names)}
    held = {key for key, out in zip(corpus.ids, corpus.held_out, strict=True) if out}
    if tasks := {
        w: own
        for w, own in tasks.items()
        if 10 <= sum(own.get(key, 0) for key in held) <= len(held) - 10
    }:
        report.tables["classification"] = table = uses.classify(vectors, tasks, seed)
        how = (
            "Whether a held-out sequence's name has a keyword, told from the mean of its terms' "
            "vectors. Balanced accuracy is 0.5 by chance."
        )
        report.sections.append(
            Section("Classifying sequences", [how, Table("By keyword", table, open=True)])
        )
    if "curve" in vectors.about:
        report.sections.append(
            Section("Training", learning_curve(pd.DataFrame(vectors.about["curve"])))
        )
    return report


def _properties(report: Report, vectors: Embeddings, probes: pd.DataFrame) -> None:
    report.tables["probes"] = probes
    done = list(probes["property"].unique()) if len(probes) else []
    if skipped := [name for name in PROPERTIES if name not in done]:
        report.opening.append(f"Too few integers have a vector to probe for: {'; '.join(skipped)}.")
    if "even" not in done:
        return
    own = probes[probes["features"] == FEATURES[0]].set_index("property")
    scores = [
        f"{quote(own.loc[p])} for “{p}” (majority {own.loc[p, 'baseline']:.1%})"
        for p in _HEADLINE
        if p in done
    ]
    report.opening.append(
        f"Probes fitted on 1 to 1,000 and tested on the {own['n'].iloc[0]:,} of 1,001 to 2,000 "
        f"with a vector reach {listed(scores)}."
    )
    how = (
        "Balanced accuracy is 0.5 by chance for a yes-or-no property, however rare. Magnitude "
        "(R² of the logarithm, in the table) and digit count (7 or more is one class) are "
        "tested on a random half of the vocabulary instead."
    )
    figure = lines(
        probes.dropna(subset="balanced"),
        x=["property"],
        series=["features"],
        value="balanced",
        title="Probes",
        unit="balanced accuracy",
        joined=False,
    )
    report.sections.append(
        Section("What do the vectors know?", [how, figure, Table("Every probe", probes)])
    )
    numbers = [n for n in range(1, TEST[-1] + 1) if n in vectors]
    shown = np.stack([vectors[n] for n in numbers])
    labels = {
        name: np.array([PROPERTIES[name](n) for n in numbers])
        for name in done
        if name != "prime, among odd"
    }
    every = np.tile(shown.mean(0), (TEST[-1], 1))  # An integer with no vector adds no power.
    every[np.array(numbers) - 1] = shown
    frequencies, shares = pictures.spectrum(every)
    peaks = [
        f"{shares[np.abs(frequencies - 1 / p).argmin()]:.1%} at period {p}" for p in (2, 5, 10)
    ]
    report.opening.append(
        f"Over 1 to 2,000, the share of the variance is {listed(peaks)}, against "
        f"{np.median(shares):.2%} at the median frequency."
    )
    best = {name: int(own.loc[name, "dimension"]) for name in labels}
    figures = [
        pictures.integer_map(numbers, shown, labels),
        pictures.best_dimensions(numbers, shown, labels, best),
        pictures.spectrum_figure(every),
    ]
    report.sections.append(
        Section("Pictures of 1 to 2,000", ["Choose a property from each figure's menu.", *figures])
    )


def _completion(report: Report, table: pd.DataFrame) -> None:
    report.tables["completion"], rows = table, table.set_index("evidence")
    best = rows.loc["all together"]
    report.opening.append(
        f"Given ten terms of {best['n']:,.0f} held-out sequences, all the evidence together gets "
        f"the next one {quote(best)} of the time, and suffix lookup {quote(rows.loc[BASELINE])}: "
        f"a gain of {quote(best, 'gain', 'points')}."
    )
    how = (
        "Lookup, differences and recurrences use the corpus or the terms alone. Only a trained "
        "language model adds evidence of its own."
    )
    report.sections.append(
        Section(
            "Completing a sequence",
            [how, Table("The first guess, and the first five", table, open=True)],
        )
    )


def name_of(about: dict[str, Any]) -> str:
    settings = about["settings"]
    if settings["method"] == "model":
        return f"{settings['model']}, layer {settings['layer']}"
    return Path(settings["vectors"]).name if settings["method"] == "file" else settings["method"]


def compare(folders: Sequence[Path]) -> Report:
    """One table of methods against properties, from the scores that each run stored."""
    runs = [read_stamped(folder / SCORES, "embedding scores", 1) for folder in folders]
    for folder, run in zip(folders, runs, strict=True):
        if run.get("revision") != revision():
            warn(
                f"{folder} is from another revision of lens-arith, whose numbers may differ. "
                "Run embed again to compute them afresh."
            )
    names = [name_of(run["about"]) for run in runs]
    names = names if len(set(names)) == len(names) else [str(folder) for folder in folders]
    parts, rows = [], []
    for name, run in zip(names, runs, strict=True):
        probes = pd.DataFrame([row for row in run["probes"] if row["features"] == FEATURES[0]])
        parts.append(probes.assign(method=name))
        row = {"method": name, "seconds": round(run["about"]["seconds"])} | {
            r["property"]: r["value"] for r in probes.to_dict("records")
        }
        rows.append(
            row | {f"completion: {r['evidence']}": r["value"] for r in run.get("completion", [])}
        )
    every = pd.concat(parts, ignore_index=True)
    if "balanced" not in every:
        raise InputError("None of these runs has enough integers to probe.")
    figure = heatmap(
        every.dropna(subset="balanced"),
        x=["property"],
        y=["method"],
        value="balanced",
        title="Balanced accuracy (0.5 is chance; for digit count, less)",
        unit="balanced accuracy",
        diverging=False,
    )
    figure.update_traces(texttemplate="%{z:.2f}").update_layout(height=220 + 36 * len(runs))
    table = pd.DataFrame(rows)
    blocks = [
        figure,
        Table("Accuracy (R² for magnitude), time and completion", table, open=True),
        Table("With intervals and controls", every[["method", *every.columns.drop("method")]]),
    ]
    return Report(
        "Methods against properties",
        sections=[Section("", blocks)],
        tables={"methods": table, "probes": every},
    )
