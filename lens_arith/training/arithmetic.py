"""Train a model on arithmetic, as a config says."""

from pathlib import Path
from typing import Any

from lens_arith.engine.batches import Row, encode
from lens_arith.engine.metrics import Metric
from lens_arith.engine.sweep import sweep
from lens_arith.errors import InputError, quoted, warn
from lens_arith.examples import Example, data_hash
from lens_arith.models.loading import build, pick_device, place_model, runner_for
from lens_arith.models.spec import ModelSpec
from lens_arith.models.text import TextFormat
from lens_arith.readers.examples import read_examples
from lens_arith.tasks.presets import task_for
from lens_arith.training.config import Config
from lens_arith.training.loop import Trainer
from lens_arith.training.streams import generated, shuffled, stream

_HELD_OUT = 1000


class ArithmeticRun:
    """Making one checks the config against its data, and writes nothing."""

    def __init__(self, config: Config, device: str | None = None) -> None:
        data, seed = config.data, config.seed
        paths = {"train": data.train_path, "val": data.val_path, "test": data.test_path}
        self.sets = {name: _answered(path) for name, path in paths.items() if path}
        self.recipe: dict[str, Any] = {
            "config": config.model_dump(mode="json"),
            "data": {name: data_hash(examples) for name, examples in self.sets.items()} or None,
        }
        task = task_for(data.preset or "pilot", **data.task)
        trained_on = (
            {"preset": data.preset, **task.model_dump(mode="json")} if data.preset else None
        )
        if data.preset:
            source, size = generated(task, seed), min(_HELD_OUT, max(1, task.size() // 40))
            self.sets = {
                split: task.sample(size, split, seed) for split in ("val", "test")
            } | self.sets
        else:
            source = shuffled(self.sets["train"], seed)
            self._warn_of_overlap()
        text = TextFormat(bos="<BOS>", eos="<EOS>", spacing=data.spacing, separator=data.separator)
        written = {
            c
            for s in self.sets.values()
            for e in s
            for c in text.render(e.prompt)[0] + str(e.answer)
        }
        vocab = [
            "<PAD>",
            "<BOS>",
            "<EOS>",
            *task.characters(),
            *sorted(written - set(task.characters())),
        ]
        spec = ModelSpec(architecture=config.model, vocab=vocab, text=text, task=trained_on)
        self.model = place_model(build(spec, seed), pick_device(device))
        self.runner, self.seed = runner_for(self.model), seed
        self.rows = {name: encode(self.runner, examples) for name, examples in self.sets.items()}
        self.settings = config.training.in_steps(len(self.sets.get("train", ())))
        if late := [step for step in self.settings.snapshots if step > (self.settings.steps or 0)]:
            raise InputError(f"snapshots {late} come after the last step, {self.settings.steps}.")
        self.stream = stream(
            self.runner, source, self.settings.batch_size, self.settings.loss, seed
        )

    def _warn_of_overlap(self) -> None:
        seen = {example.prompt for example in self.sets["train"]}
        for name in sorted(self.sets.keys() - {"train"}):
            if count := sum(example.prompt in seen for example in self.sets[name]):
                warn(
                    f"{count} of the {len(self.sets[name])} {name} prompts are in the training "
                    "data too."
                )

    def fit(self, out: Path) -> list[dict[str, Any]]:
        """Train, or go on training, in `out`. Returns the learning curve."""
        trainer = Trainer(self.runner, self.stream, self.settings, out, self.recipe)
        trainer.fit(
            self.settings.steps or 0, self.seed, lambda: self._validate(self.rows.get("val"))
        )
        return trainer.curve

    def _validate(self, rows: list[Row] | None) -> dict[str, float]:
        if not rows:
            return {}
        right = sweep(self.runner, rows, [], Metric("accuracy")).baseline[:, 0]
        depths = [row.example.labels.get("depth") for row in rows]
        scores = {"accuracy": float(right.mean())}
        for depth in sorted({d for d in depths if isinstance(d, int)}):
            scores[f"accuracy_depth_{depth}"] = float(right[[d == depth for d in depths]].mean())
        return scores


def _answered(path: str) -> list[Example]:
    examples = read_examples(path)
    if bare := next((example for example in examples if example.answer is None), None):
        raise InputError(f"{path}: {quoted(bare.prompt)} has no answer to learn from.")
    return examples
