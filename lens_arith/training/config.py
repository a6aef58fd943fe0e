"""The training config. Its keys are the step-free study's, where that has them."""

import json
import math
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from lens_arith.data.arguments import MAX_COUNT
from lens_arith.data.settings import Settings
from lens_arith.errors import InputError
from lens_arith.models.spec import Architecture
from lens_arith.tasks.base import Task
from lens_arith.tasks.fields import written
from lens_arith.tasks.generator import Expressions
from lens_arith.tasks.presets import task_for

MAX_SNAPSHOTS = 1000
_MOST_TAUGHT_OPERANDS = 100  # Intermediates are found by recursion.
Share = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Steps = Annotated[int, Field(gt=0, le=MAX_COUNT)]
BatchSize = Annotated[int, Field(gt=0, le=1_000_000)]
# Stored recipes name these keys only if they are set, so that runs from before them still resume.
_OPTIONAL_KEYS = {
    "data": ["mix", "allow_wrong_answers"],
    "training": ["auxiliary", "compile", "keep_every", "keep_log"],
}


def _along(schedule: float | dict[float, float], progress: float) -> float:
    """One value, or values at points of the run that straight lines join."""
    if not isinstance(schedule, dict):
        return schedule
    places, values = zip(*sorted(schedule.items()), strict=True)
    return float(np.interp(progress, places, values))


class MixedTask(Settings):
    """Another task that takes a share of the training examples."""

    preset: str | None = None
    """Left out, it is the main task, changed by `task`."""
    task: dict[str, Any] = Field(default_factory=dict)
    share: Share | Annotated[dict[Share, Share], Field(min_length=1)]
    """One share, or shares at points of the run from 0 to 1, joined by straight lines."""

    @property
    def points(self) -> dict[float, float]:
        return self.share if isinstance(self.share, dict) else {0.0: self.share}

    def share_at(self, progress: float) -> float:
        return _along(self.share, progress)


class Data(Settings):
    """A generated task (`preset`, changed by `task`), or files."""

    preset: str | None = None
    task: dict[str, Any] = Field(default_factory=dict)
    mix: list[MixedTask] = Field(default_factory=list)
    """The main task has the share that these leave, and is the one that is validated."""
    train_path: str | None = None
    val_path: str | None = None
    test_path: str | None = None
    allow_wrong_answers: bool = False
    """As in `read_examples`."""
    spacing: str = ""
    separator: str = "="
    """As in `TextFormat`."""

    @pydantic.field_serializer("task", when_used="json")
    def _without_code(self, task: dict[str, Any]) -> Any:
        def plain(value: Any) -> Any:
            return written(value) if isinstance(value, range) else "a function"

        return json.loads(json.dumps(task, default=plain))

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if (self.preset is None) == (self.train_path is None):
            raise InputError("give either preset or train_path")
        if self.preset is None and (self.task or self.mix):
            raise InputError("task and mix change a preset, and have no meaning with train_path")
        if self.allow_wrong_answers and not self.paths():
            raise InputError("allow_wrong_answers is for files, and none is named")
        if len({getattr(task, "test_share", None) for task in self.tasks()}) > 1:
            raise InputError(
                "the tasks of mix differ in test_share, so one would train on what another holds "
                "out. Give them all the same, or none"
            )
        for point in {point for other in self.mix for point in other.points}:
            total = sum(other.share_at(point) for other in self.mix)
            if total > 1 + 1e-9:
                raise InputError(f"the shares in mix add up to {total:g} at {point:g} of the run")
        return self

    def paths(self) -> dict[str, str]:
        """The files that are named, by split."""
        paths = {"train": self.train_path, "val": self.val_path, "test": self.test_path}
        return {split: path for split, path in paths.items() if path is not None}

    def tasks(self) -> list[Task]:
        """The main task, then those of `mix`. Files are written in the pilot's characters."""
        main = task_for(self.preset or "pilot", **self.task)
        others = (
            task_for(other.preset, **other.task) if other.preset else main.but(**other.task)
            for other in self.mix
        )
        return [main, *others]

    def shares(self, progress: float) -> list[float]:
        others = [other.share_at(progress) for other in self.mix]
        return [max(0.0, 1 - sum(others)), *others]


class Optimizer(Settings):
    name: Literal["adamw", "muon"] = "adamw"
    lr: PositiveFloat = 3e-4
    weight_decay: NonNegativeFloat = 0.01
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    warmup_steps: int = Field(100, ge=0, le=MAX_COUNT)
    decay_share: Share = 0.5
    """The last share of the steps, over which the rate falls linearly to zero."""
    decay_through: dict[Steps, NonNegativeFloat] = Field(default_factory=dict)
    """In place of `decay_share`: by step, shares of `lr` to pass through on the way to zero."""
    clip: PositiveFloat = 1.0

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.decay_through and self.decay_share != Optimizer.model_fields["decay_share"].default:
            raise InputError("give either decay_share or decay_through")
        return self


class Auxiliary(Settings):
    """A loss on the intermediates of an expression. The lists have one layer for each stage."""

    column_layers: list[NonNegativeInt] = Field(min_length=1)
    """The layers after which the stream should hold the column totals."""
    digit_layers: list[NonNegativeInt] = Field(min_length=1)
    """The layers after which it should hold the digits and the sign."""
    places: int = Field(6, gt=0, le=100)
    """How many of the lowest digits are asked for."""
    weight: PositiveFloat | Annotated[dict[Share, NonNegativeFloat], Field(min_length=1)] = 1.0
    """One weight, or weights at points of the run from 0 to 1, joined by straight lines."""

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.column_layers) != len(self.digit_layers):
            raise InputError("column_layers and digit_layers each need one layer for each stage")
        return self

    @property
    def layers(self) -> list[int]:
        return [*self.column_layers, *self.digit_layers]

    def weight_at(self, progress: float) -> float:
        return _along(self.weight, progress)


class Training(Settings):
    steps: Steps | None = None
    num_epochs: Steps | None = None
    batch_size: BatchSize = 128
    loss: Literal["answer", "all"] = "answer"
    precision: Literal["fp32", "fp16", "bf16", "auto"] = "fp32"
    compile: bool | None = None
    """Left out, a run is compiled if it is long enough to win back the minute that takes."""
    eval_interval: PositiveInt = 500
    save_interval: PositiveInt = 250
    """Both count epochs if the run's length is given in epochs, and otherwise steps."""
    snapshots: list[NonNegativeInt] = Field(default_factory=list)
    """Steps at which a checkpoint is kept."""
    keep_every: Steps | None = None
    """Keep one at step 0 and at each multiple of this."""
    keep_log: int | None = Field(None, ge=2, le=MAX_SNAPSHOTS)
    """Keep one at step 0 and at this many steps, from 1 to the last, evenly spaced in log."""
    optimizer: Optimizer = Optimizer()
    auxiliary: Auxiliary | None = None

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if (self.steps is None) == (self.num_epochs is None):
            raise InputError("give either steps or num_epochs")
        return self

    def in_steps(self, examples: int) -> "Training":
        """The same settings with epochs, over that many examples, turned into steps."""
        if self.num_epochs is None:
            return self
        epoch = math.ceil(examples / self.batch_size)
        given = {"eval_interval", "save_interval"} & self.model_fields_set
        intervals = {name: getattr(self, name) * epoch for name in given}
        return self.but(num_epochs=None, steps=self.num_epochs * epoch, **intervals)

    def kept_steps(self) -> set[int]:
        """The steps that `snapshots`, `keep_every` and `keep_log` ask for."""
        last = self.steps or 0
        for name in ("snapshots", "keep_every", "keep_log"):
            if np.max(getattr(self, name) or 0) > last:
                raise InputError(f"{name} goes beyond the run's last step, {last}.")
        evenly = range(0, last + 1, self.keep_every) if self.keep_every else range(0)
        if len(evenly) + len(self.snapshots) > MAX_SNAPSHOTS + 1:
            raise InputError(
                f"A run keeps at most {MAX_SNAPSHOTS:,} checkpoints after step 0. Raise "
                "keep_every, or name fewer snapshots."
            )
        kept = {*self.snapshots, *evenly}
        if self.keep_log:
            # The first few would round to the same step, so they count up by one.
            spaced = enumerate(np.geomspace(1, last, self.keep_log), 1)
            kept |= {0, *(max(count, round(step)) for count, step in spaced)}
        return kept


class Config(Settings):
    seed: int = Field(42, ge=0, lt=2**64)
    model: Architecture = Architecture()
    data: Data
    training: Training

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.model.kind == "masked":
            raise InputError("a masked model is trained by `lens-arith embed`, not on arithmetic")
        if self.training.num_epochs and not self.data.train_path:
            raise InputError("a generated stream has no epochs: give training.steps")
        if self.training.compile and self.model.kind != "transformer":
            raise InputError("only a transformer can be compiled: leave out training.compile")
        if self.training.auxiliary:
            self._check_auxiliary(self.training.auxiliary)
        return self

    def _check_auxiliary(self, auxiliary: Auxiliary) -> None:
        if self.model.kind != "transformer":
            raise InputError("training.auxiliary is only for a transformer")
        if max(auxiliary.layers) >= self.model.num_layers - 1:
            raise InputError(
                f"training.auxiliary names layer {max(auxiliary.layers)}. Its layers must come "
                f"before the last, {self.model.num_layers - 1}, which has to write the answer"
            )
        data = self.data
        is_plain = data.preset and not data.spacing and data.separator == "="
        tasks = data.tasks()
        expressions = [task for task in tasks if isinstance(task, Expressions)]
        if not is_plain or len(expressions) < len(tasks):
            raise InputError(
                "training.auxiliary needs a preset of expressions, such as step-free, with no "
                "spacing and no other separator"
            )
        if any(task.n_operands[1] > _MOST_TAUGHT_OPERANDS for task in expressions):
            raise InputError(f"training.auxiliary takes at most {_MOST_TAUGHT_OPERANDS} operands")

    def recipe(self) -> dict[str, Any]:
        """The config as a run stores it."""
        values = self.model_dump(mode="json")
        for section, keys in _OPTIONAL_KEYS.items():
            fields = type(getattr(self, section)).model_fields
            for key in keys:
                default = fields[key].get_default(call_default_factory=True, validated_data={})
                if values[section][key] == default:
                    del values[section][key]
        return values
