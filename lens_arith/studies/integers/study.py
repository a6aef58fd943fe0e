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
from lens_arith.viz.charts import heatmap, lines, ranking
from lens_arith.viz.figures import learning_curve
from lens_arith.viz.page import Finding, Section, Table
from lens_arith.viz.style import subtitled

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
        Section("Growing a set", [how, Table("Precision at 10", report.tables["sets"])])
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
        report.sections.append(Section("Classifying sequences", [how, Table("By keyword", table)]))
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
    heading, name = "What do the vectors know?", name_of(vectors.about)
    asked = [p for p in _HEADLINE if p in done]
    scores = [f"{quote(own.loc[p], 'balanced')} for “{p}”" for p in asked]
    read = [f"“{p}”" for p in asked if own.loc[p, "balanced_low"] > 0.5]
    claim = f"A probe reads {listed(read)} better than chance."
    evidence = (
        f"Probes are fitted on 1 to 1,000, and tested on the {own['n'].iloc[0]:,} of 1,001 to "
        f"2,000 with a vector. Their balanced accuracy, where chance is 50%, is {listed(scores)}."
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
        title="Probing for each property, from the vectors and from rival features",
        unit="balanced accuracy",
        joined=False,
        percent=True,
    ).update_layout(height=480)
    subtitled(figure, name, "balanced accuracy")
    claim = claim if read else "No probe for parity, divisibility or primes clearly beats chance."
    report.opening.append(Finding(claim, evidence, figure, heading))
    report.sections.append(Section(heading, [how, Table("Every probe", probes)]))
    numbers = [n for n in range(1, TEST[-1] + 1) if n in vectors]
    shown = np.stack([vectors[n] for n in numbers])
    labels = {
        p: np.array([PROPERTIES[p](n) for n in numbers]) for p in done if p != "prime, among odd"
    }
    every = np.tile(shown.mean(0), (TEST[-1], 1))  # An integer with no vector adds no power.
    every[np.array(numbers) - 1] = shown
    frequencies, shares = pictures.spectrum(every)
    peaks = [
        f"{shares[np.abs(frequencies - 1 / p).argmin()]:.1%} at period {p}" for p in (2, 5, 10)
    ]
    claim = f"The strongest period in the vectors is {1 / frequencies[shares.argmax()]:,.4g}."
    evidence = (
        f"Over 1 to 2,000, it has {shares.max():.1%} of the variance. The share is "
        f"{listed(peaks)}, against {np.median(shares):.2%} at the median frequency."
    )
    report.opening.append(
        Finding(claim, evidence, subtitled(pictures.spectrum_figure(every), name))
    )
    best = {p: int(own.loc[p, "dimension"]) for p in labels}
    figures = [
        pictures.integer_map(numbers, shown, labels),
        pictures.best_dimensions(numbers, shown, labels, best),
    ]
    report.sections.append(
        Section(
            "Pictures of 1 to 2,000",
            ["Choose a property from each figure's menu.", *(subtitled(f, name) for f in figures)],
        )
    )


def _completion(report: Report, table: pd.DataFrame) -> None:
    report.tables["completion"], rows = table, table.set_index("evidence")
    best, heading = rows.loc["all together"], "Completing a sequence"
    evidence = (
        f"Given ten terms of {best['n']:,.0f} held-out sequences, all the evidence together gets "
        f"the next one {quote(best)} of the time, and suffix lookup {quote(rows.loc[BASELINE])}: "
        f"a gain of {quote(best, 'gain', 'points')}."
    )
    figure = ranking(
        table.sort_values("value", ascending=False),
        y=["evidence"],
        title="Guessing the next term, from each kind of evidence",
        unit="first guess right",
        percent=True,
    )
    claim = f"The next term of a sequence is guessed {best['value']:.1%} of the time."
    figure = subtitled(figure, "accuracy", f"n = {best['n']:,.0f}")
    report.opening.append(Finding(claim, evidence, figure, heading))
    how = (
        "Lookup, differences and recurrences use the corpus or the terms alone. Only a trained "
        "language model adds evidence of its own."
    )
    blocks = [how, Table("The first guess, and the first five", table)]
    report.sections.append(Section(heading, blocks))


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
        title="Probing each method's vectors for each property",
        unit="balanced accuracy",
        diverging=False,
    )
    figure.update_traces(texttemplate="%{z:.2f}").update_layout(height=260 + 36 * len(runs))
    shared = every.dropna(subset="balanced").pivot_table("balanced", "method", "property")
    means = shared.dropna(axis=1).mean(axis=1).sort_values(ascending=False)
    scores = listed([f"{mean:.1%} for {name}" for name, mean in means.items()])
    finding = Finding(
        f"On average, probes read the most from {means.index[0]}.",
        f"Over the {shared.dropna(axis=1).shape[1]} properties that every run was probed for, the "
        f"mean balanced accuracy is {scores}. Chance is 50%, and less for digit count.",
        figure,
    )
    table = pd.DataFrame(rows)
    blocks = [
        Table("Accuracy (R² for magnitude), time and completion", table),
        Table("With intervals and controls", every[["method", *every.columns.drop("method")]]),
    ]
    return Report(
        "Methods against properties",
        opening=[finding],
        sections=[Section("", blocks)],
        tables={"methods": table, "probes": every},
    )
