"""The training config. Its keys are the step-free study's, where that has them."""

import math
from typing import Any, Literal, Self

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from lens_arith.errors import InputError
from lens_arith.models.spec import Architecture
from lens_arith.settings import Settings
from lens_arith.tasks.presets import task_for


class Data(Settings):
    """A generated task (`preset`, changed by `task`), or files."""

    preset: str | None = None
    task: dict[str, Any] = pydantic.Field(default_factory=dict)
    train_path: str | None = None
    val_path: str | None = None
    test_path: str | None = None
    spacing: str = ""
    separator: str = "="
    """As in `TextFormat`."""

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if (self.preset is None) == (self.train_path is None):
            raise InputError("give either preset or train_path")
        if self.preset is not None:
            task_for(self.preset, **self.task)
        elif self.task:
            raise InputError("task changes a preset, and has no meaning with train_path")
        return self


class Optimizer(Settings):
    name: Literal["adamw", "muon"] = "adamw"
    lr: PositiveFloat = 3e-4
    weight_decay: NonNegativeFloat = 0.01
    betas: tuple[float, float] = (0.9, 0.999)
    warmup_steps: NonNegativeInt = 100
    decay_share: float = pydantic.Field(0.5, ge=0, le=1)
    """The last share of the steps, over which the rate falls linearly to zero."""
    decay_through: dict[PositiveInt, NonNegativeFloat] = pydantic.Field(default_factory=dict)
    """In place of `decay_share`: by step, shares of `lr` to pass through on the way to zero."""
    clip: PositiveFloat = 1.0


class Training(Settings):
    steps: PositiveInt | None = None
    num_epochs: PositiveInt | None = None
    batch_size: PositiveInt = 128
    loss: Literal["answer", "all"] = "answer"
    precision: Literal["fp32", "fp16", "bf16", "auto"] = "fp32"
    eval_interval: PositiveInt = 500
    save_interval: PositiveInt = 250
    """Both count epochs if the run's length is given in epochs, and otherwise steps."""
    snapshots: list[NonNegativeInt] = pydantic.Field(default_factory=list)
    optimizer: Optimizer = Optimizer()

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


class Config(Settings):
    seed: NonNegativeInt = 42
    model: Architecture = Architecture()
    data: Data
    training: Training

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.model.kind == "masked":
            raise InputError("a masked model is trained by `lens-arith embed`, not on arithmetic")
        if self.training.num_epochs and not self.data.train_path:
            raise InputError("a generated stream has no epochs: give training.steps")
        return self
