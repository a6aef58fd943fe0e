"""From a config to a model, its data and its batches."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from lens_arith.data.examples import Example, data_hash
from lens_arith.errors import InputError, quoted, warn
from lens_arith.models.interface import too_long
from lens_arith.models.loading import build, pick_device, place_model, runner_for
from lens_arith.models.spec import ModelSpec
from lens_arith.models.text import TextFormat
from lens_arith.readers.examples import read_examples
from lens_arith.tasks.templates import Template
from lens_arith.training import auxiliary, packing, streams
from lens_arith.training.config import Config, Data
from lens_arith.training.limits import check_fits
from lens_arith.training.loop import Trainer

_HELD_OUT = 1000
# Wider rows waste less on padding, and more on attention between different examples.
_LEAST_WIDTH = 32
_MOST_HASHED = 100_000


class ArithmeticRun:
    """Making one checks the config against its data, and writes nothing.

    Attributes:
        sets: The examples of "val" and "test", and of "train" if those come from a file.
        recipe: All that decides the weights. A stored run is only continued if its own is equal.
        resumable: False if the recipe cannot vouch for the data, since Python functions make it.
    """

    def __init__(self, config: Config, device: str | torch.device | None = None) -> None:
        data = config.data
        self.seed = config.seed
        self.tasks = data.tasks()
        self.sets, held_out = _read_files(data)
        self.held_out = held_out
        self.settings = config.training.in_steps(len(self.sets.get("train", ())))
        self.steps = self.settings.steps or 0
        self.kept_steps = self.settings.kept_steps()
        self.resumable = True
        hashes = {split: data_hash(examples) for split, examples in self.sets.items()}
        size = self.settings.batch_size
        if data.preset:
            hashes |= self._describe_stream(held_out)
            self.source = streams.generated(
                self.tasks, lambda step: data.shares(step / self.steps), held_out, size, self.seed
            )
            for split in ("val", "test"):
                examples = self.sets.get(split) or self.tasks[0].held_out(
                    split, _HELD_OUT, self.seed
                )
                if examples:
                    self.sets[split] = examples
        else:
            self.source = streams.shuffled(_pairs(self.sets["train"]), size, self.seed)
        self.recipe: dict[str, Any] = {"config": config.recipe(), "data": hashes or None}
        self.spec = self._spec(config)
        self._ids = {token: i for i, token in enumerate(self.spec.vocab)}
        place = pick_device(device)
        longest = {split: self._longest(_pairs(examples)) for split, examples in self.sets.items()}
        check_fits(self.spec, size * min(longest.values(), default=1) // 2, place)
        self.width = max(
            _LEAST_WIDTH, self._longest_generated() if data.preset else longest["train"]
        )
        self.source(0)  # A stream that has nothing to give fails here.
        self.model = place_model(build(self.spec, self.seed), place)
        self.runner = runner_for(self.model)

    def _has_functions(self) -> bool:
        task = self.tasks[0]
        if not isinstance(task, Template):
            return False
        return any(map(callable, [task.answer, task.wrong, task.where, *task.labels.values()]))

    def _describe_stream(self, held_out: streams.HeldOut) -> dict[str, Any]:
        """What decides the generated examples, beyond the config."""
        task = self.tasks[0]
        found: dict[str, Any] = {"left_out": len(held_out.problems)} if held_out.problems else {}
        if isinstance(task, Template):
            # A function is known only by what it gives, so all of that is hashed if it can be.
            listed = self._has_functions() and task.size() <= _MOST_HASHED
            self.resumable = listed or not self._has_functions()
            examples = task.examples() if listed else task.held_out("train", _HELD_OUT, self.seed)
            found["train"] = data_hash(examples)
        return found

    def _spec(self, config: Config) -> ModelSpec:
        data = config.data
        task = self.tasks[0]
        text = TextFormat(bos="<BOS>", eos="<EOS>", spacing=data.spacing, separator=data.separator)
        examples = [example for split in self.sets.values() for example in split]
        texts = [text.render(example.prompt)[0] for example in examples]
        texts += [str(answer) for e in examples for answer in (e.answer, *e.other_answers)]
        tokens = {token for part in texts for token in task.tokens(part)}
        plain = {character for example in examples for character in example.prompt}
        if data.preset:
            generated = {token for other in self.tasks for token in other.vocabulary()}
            tokens |= (generated | {" "}) if data.spacing else generated
            plain |= generated
        if data.spacing and not plain & set(data.spacing):
            raise InputError(f"data.spacing cannot apply: no prompt has any of {data.spacing!r}.")
        if data.separator != "=" and "=" not in plain:
            raise InputError("data.separator cannot apply: it stands for =, which no prompt has.")
        known = task.vocabulary()
        vocab = ["<PAD>", "<BOS>", "<EOS>", *known, *sorted(tokens - set(known))]
        trained_on = None
        if data.preset and not self._has_functions():  # A Python function cannot be stored.
            preset = "template" if isinstance(task, Template) else data.preset
            trained_on = {"preset": preset, **task.model_dump(mode="json")}
        return ModelSpec(architecture=config.model, vocab=vocab, text=text, task=trained_on)

    def tokenize(self, prompt: str, answer: str) -> packing.Tokenized:
        """The task cuts a text into tokens, so a look-up does the tokenizer's work, and sooner."""
        split = self.tasks[0].tokens
        asked = split(self.spec.text.render(prompt)[0])
        try:
            ids = [self._ids[token] for token in ("<BOS>", *asked, *split(answer), "<EOS>")]
        except KeyError as error:
            raise InputError(
                f"{quoted(prompt + answer)} has the token {error}, which is too rare in the task "
                "to have been seen when the vocabulary was made."
            ) from None
        return packing.Tokenized(ids, 1 + len(asked) if self.settings.loss == "answer" else 1)

    def _longest(self, pairs: Sequence[streams.Pair]) -> int:
        """The most tokens that the model reads for one of them, which must fit its context."""
        context = self.spec.architecture.max_seq_len
        length, text = max((len(self.tokenize(*pair).ids) - 1, "".join(pair)) for pair in pairs)
        if length > context:
            raise InputError(f"{too_long(text, length, context)} Raise model.max_seq_len.")
        return length

    def _longest_generated(self) -> int:
        """A bound on the tokens of the run's examples. If that does not fit, all are drawn."""
        text = self.spec.text
        context = self.spec.architecture.max_seq_len
        spaces = 2 if text.spacing else 0
        bounds = [task.longest() or (context, 0) for task in self.tasks]
        bound = max(characters + spaces * operators for characters, operators in bounds)
        bound += 1 + len(text.separator)
        if bound <= context:
            return bound
        steps = tqdm(range(self.steps), "check lengths", delay=3, leave=False)
        return max(self._longest(self.source(step)) for step in steps)

    def stream(self, step: int) -> Sequence[Any]:
        """That step's batch, laid out for this kind of model."""
        pairs = self.source(step)
        batch = [self.tokenize(*pair) for pair in pairs]
        if self.spec.architecture.kind != "transformer":
            return packing.grouped(batch)
        tree = packing.pack_tree(batch, self.width)
        if self.settings.auxiliary is None:
            return [tree]
        prompts = [prompt for prompt, _ in pairs]
        progress = step / self.steps
        return [auxiliary.lesson(tree, prompts, self.held_out, self.settings.auxiliary, progress)]

    def fit(
        self, out: Path | None, validate: Callable[[], dict[str, float]] = dict
    ) -> list[dict[str, Any]]:
        """Train, or go on training, in `out`. Returns the curve, with what `validate` gives."""
        trainer = Trainer(self.runner, self.stream, self.settings, out, self.recipe)
        trainer.fit(self.seed, validate, resume=self.resumable)
        return trainer.curve


def _pairs(examples: Sequence[Example]) -> list[streams.Pair]:
    return [(example.prompt, str(example.answer)) for example in examples]


def _read_files(data: Data) -> tuple[dict[str, list[Example]], streams.HeldOut]:
    """Each file's examples. Those for training lack the problems of the other two."""
    sets = {}
    for split, path in data.paths().items():
        sets[split] = read_examples(path, allow_wrong_answers=data.allow_wrong_answers)
        for example in sets[split]:
            if example.answer is None:
                raise InputError(f"{path}: {quoted(example.prompt)} has no answer to learn from.")
    held_out = streams.HeldOut(e.prompt for split in ("val", "test") for e in sets.get(split, ()))
    if "train" in sets:
        count = len(sets["train"])
        sets["train"] = [example for example in sets["train"] if example.prompt not in held_out]
        overlap = f"{count - len(sets['train']):,} of the {count:,} examples in {data.train_path}"
        if not sets["train"]:
            raise InputError(f"{overlap} are in the validation or test file, so none is left.")
        if len(sets["train"]) < count:
            warn(f"{overlap} are in the validation or test file, and are left out of training.")
    return sets, held_out
