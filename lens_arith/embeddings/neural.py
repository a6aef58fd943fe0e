"""Language models over integer sequences: next-term (LSTM, transformer) and masked."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from jaxtyping import Int

from lens_arith.embeddings.corpus import PREFIX, Corpus
from lens_arith.embeddings.methods import Method
from lens_arith.embeddings.vocabulary import Vocabulary
from lens_arith.errors import InputError
from lens_arith.models.loading import build, pick_device, place_model, runner_for
from lens_arith.models.spec import Architecture, ModelSpec
from lens_arith.models.text import TextFormat
from lens_arith.training.config import Optimizer, Training
from lens_arith.training.limits import check_fits
from lens_arith.training.loop import Trainer
from lens_arith.training.packing import IGNORED, Group
from lens_arith.training.step import Stream

_CONTEXT = 32
_MASKED_SHARE = 0.25
_VALIDATION_ONE_IN = 50
_LEAST_VALIDATION = 20
Sequences = list[Int[np.ndarray, " token"]]


def untrained(method: Method, vocabulary: Vocabulary, device: str | None) -> Any:
    """Its tokens are the vocabulary's, then the start of a sequence, then the mask."""
    kind = method.method
    dim = method.dim
    shape = {"name": kind, "kind": kind, "d_model": dim, "num_layers": 2, "max_seq_len": _CONTEXT}
    if kind != "lstm":
        if dim % 2:
            raise InputError(f"A transformer needs an even --dim, got {dim}.")
        heads = max(count for count in (1, 2, 4, 5) if dim % (2 * count) == 0)
        shape |= {"num_heads": heads, "d_ff": 3 * dim}
    vocab = [*vocabulary.tokens, "<BOS>", "<MASK>"]
    spec = ModelSpec(
        architecture=Architecture.parse(shape), vocab=vocab, text=TextFormat(bos="<BOS>")
    )
    check_fits(spec, method.batch_size * _CONTEXT, pick_device(device))
    return place_model(build(spec, method.seed), pick_device(device))


def _split(corpus: Corpus, vocabulary: Vocabulary) -> tuple[Sequences, Sequences]:
    """The sequences to train on, and those to validate on. None of them is held out for tests."""
    training: Sequences = []
    validation: Sequences = []
    for ids in vocabulary.training_sequences(corpus):
        # As in the test split, sequences that begin alike stay on one side.
        start = xxhash.xxh3_64_intdigest(ids[:PREFIX].tobytes())
        (training if start % _VALIDATION_ONE_IN else validation).append(ids)
    if len(validation) < _LEAST_VALIDATION or not training:  # A tiny corpus has none to spare.
        return training + validation, []
    return training, validation


def _windows(sequences: Sequences, vocabulary: Vocabulary, method: Method) -> Stream:
    """Half the windows begin where a sequence does, and half anywhere."""
    bos = len(vocabulary.tokens)
    mask = bos + 1
    text = np.concatenate([np.append(bos, ids) for ids in sequences])
    starts = np.flatnonzero(text == bos)

    def batch(step: int) -> list[Group]:
        rng = np.random.default_rng([method.seed, step])
        length = rng.integers(_CONTEXT // 3, _CONTEXT + 1)
        half = method.batch_size // 2
        firsts = np.append(
            rng.choice(starts, method.batch_size - half), rng.integers(len(text), size=half)
        )
        window = torch.from_numpy(text.take(firsts[:, None] + np.arange(length + 1), mode="wrap"))
        tokens = window[:, :-1]
        if method.method != "masked":
            return [Group(tokens, window[:, 1:].masked_fill(window[:, 1:] == bos, IGNORED))]
        hidden = torch.from_numpy(rng.random(tokens.shape) < _MASKED_SHARE) & (tokens != bos)
        hidden[0, -1] |= not hidden.any()  # A small batch must still have something to predict.
        return [Group(tokens.masked_fill(hidden, mask), tokens.masked_fill(~hidden, IGNORED))]

    return batch


def train(model: Any, corpus: Corpus, vocabulary: Vocabulary, method: Method, out: Path) -> Trainer:
    steps = method.steps
    warmup = min(50, steps // 10)
    settings = Training(
        steps=steps,
        batch_size=method.batch_size,
        eval_interval=max(1, steps // 15),
        optimizer=Optimizer(
            name="muon", lr=1e-2, weight_decay=0.05, betas=(0.9, 0.99), warmup_steps=warmup
        ),
    )
    recipe = {
        "training": settings.model_dump(mode="json", exclude={"keep_every", "keep_log"}),
        "corpus": corpus.fingerprint(),
        "seed": method.seed,
    }
    training, validation = _split(corpus, vocabulary)
    windows = _windows(training, vocabulary, method)
    # The precision follows the machine, and so is no part of the recipe.
    trainer = Trainer(runner_for(model), windows, settings.but(precision="auto"), out, recipe)
    parts = []
    if validation:
        # Runs of any seed and batch size are scored on the same windows, so that they compare.
        usual = Method(method=method.method)
        fixed = _windows(validation, vocabulary, usual)
        batches = range(math.ceil(len(validation) / usual.batch_size))
        parts = [part for batch in batches for part in fixed(batch)]

    def validate() -> dict[str, float]:
        targets = sum(int((part.targets != IGNORED).sum()) for part in parts)
        return {"validation_loss": trainer.stepper.total_loss(parts) / targets} if parts else {}

    trainer.fit(method.seed, validate)
    return trainer


def next_terms(model: Any, vocabulary: Vocabulary) -> Callable[[list[int]], dict[int, float]]:
    """The likeliest next terms among those that have a token, from the last 32 tokens."""
    runner = runner_for(model)
    known = len(vocabulary.integers)
    bos = len(vocabulary.tokens)
    blank = [] if runner.causal else [bos + 1]  # A masked model fills in a mask.

    def predict(terms: list[int]) -> dict[int, float]:
        ids = [bos, *vocabulary.encode(terms), *blank][-_CONTEXT:]
        with runner.inference():
            chances = runner.unembed(runner.run(torch.tensor([ids]), keep=1))[0, 0].softmax(-1)
        top = chances[:known].topk(min(20, known))
        return {vocabulary.integers[i]: float(chances[i]) for i in top.indices.tolist()}

    return predict
