"""The training loop. Killed and run again, it reaches the weights of an unbroken run."""

import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from lens_arith.errors import InputError
from lens_arith.models.checkpoints import INDEX, Checkpoint, save_checkpoint
from lens_arith.models.precision import has_bf16
from lens_arith.models.runner import Runner
from lens_arith.training.checkpoints import snapshot_folder
from lens_arith.training.config import Training
from lens_arith.training.optimizers import learning_rate
from lens_arith.training.step import Part, Stepper, Stream

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def _precision(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return _DTYPES[name]
    if device.type == "cuda":
        return torch.bfloat16 if has_bf16(device) else torch.float16
    # Without hardware for it, bf16 is many times slower than fp32.
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


@contextmanager
def _repeatable(device: torch.device) -> Iterator[None]:
    """Leave the caller's random state alone, and add up in a fixed order.

    By default, threads add into an embedding's gradient in whatever order they get there.
    """
    settings: Any = torch.utils.deterministic
    strict = torch.are_deterministic_algorithms_enabled()
    lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    filling = settings.fill_uninitialized_memory
    try:
        torch.use_deterministic_algorithms(True, warn_only=device.type != "cpu")
        settings.fill_uninitialized_memory = False
        with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
            yield
    finally:
        torch.use_deterministic_algorithms(strict, warn_only=lenient)
        settings.fill_uninitialized_memory = filling


class Trainer:
    """Trains `runner.model` on `stream`, with checkpoints in `out` if there is one.

    `recipe` is stored with them, and must be the same for a run to resume.
    """

    def __init__(
        self,
        runner: Runner,
        stream: Stream,
        settings: Training,
        out: Path | None,
        recipe: dict[str, Any],
    ) -> None:
        self.runner = runner
        self.stream = stream
        self.settings = settings
        self.out = out
        self.recipe = recipe
        self.stepper = Stepper(runner, settings, _precision(settings.precision, runner.device))
        self.steps = settings.steps or 0
        self.step = 0
        self.seconds = 0.0
        self.saved: int | None = None
        self.curve: list[dict[str, float]] = []
        self.losses: list[float] = []  # Since the curve's last point.

    def fit(
        self, seed: int, validate: Callable[[], dict[str, float]] = dict, *, resume: bool = True
    ) -> None:
        """`validate` gives the scores for each point of the curve."""
        kept = self.settings.kept_steps()
        if self.out and resume and (self.out / INDEX).exists():
            self._resume(self.out)
        elif self.out and 0 in kept:
            self._save(snapshot_folder(self.out, 0), resumable=False)
        if self.step == self.steps:
            return
        bar = tqdm(total=self.steps, initial=self.step, desc="train", unit="step", mininterval=1)
        with bar, _repeatable(self.runner.device):
            self.stepper.prepare(self.stream(0)[0], self.steps)
            while self.step < self.steps:
                began = time.perf_counter()
                torch.manual_seed(hash((seed, self.step)))  # Dropout's draws, too, must resume.
                self._update(self.stream(self.step))
                self.step += 1
                self.seconds += time.perf_counter() - began
                bar.update()
                validating = self._is_due(self.settings.eval_interval)
                saving = self._is_due(self.settings.save_interval)
                if not (validating or saving or self.step in kept):
                    continue
                # The last update may be the one that broke the weights.
                self._check(self.stepper.total_loss(self.stream(0)))
                if validating:
                    scores = {"loss": sum(self.losses) / len(self.losses), **validate()}
                    self.curve.append(self._progress() | scores)
                    self.losses = []
                    bar.set_postfix(scores)
                if self.out and self.step in kept:
                    self._save(snapshot_folder(self.out, self.step), resumable=False)
                if self.out and saving:
                    self._save(self.out, resumable=self.step < self.steps)
                    self.saved = self.step

    def _update(self, parts: Sequence[Part]) -> None:
        rate = learning_rate(self.step, self.steps, self.settings.optimizer)
        self.losses.append(self.stepper(parts, rate))
        self._check(self.losses[-1])

    def _is_due(self, interval: int) -> bool:
        return self.step % interval == 0 or self.step == self.steps

    def _check(self, loss: float) -> None:
        if not math.isfinite(loss):
            kept = "" if self.saved is None else f" The checkpoint of step {self.saved} is kept."
            raise InputError(
                f"The loss became {loss} at step {self.step}. Lower the learning rate.{kept}"
            )

    def _progress(self) -> dict[str, Any]:
        return {"step": self.step, "examples": self.step * self.settings.batch_size}

    def _rounding(self) -> str:
        """What decides the order and precision of sums, which training magnifies."""
        precision = str(self.stepper.dtype).removeprefix("torch.")
        return f"{precision} and {torch.get_num_threads()} thread(s) on {self.runner.device.type}"

    def _save(self, folder: Path, *, resumable: bool) -> None:
        tensors = {"weights": self.stepper.weights}
        training = {
            "recipe": self.recipe,
            **self._progress(),
            "seconds": round(self.seconds, 1),
            "curve": self.curve,
            "rounding": self._rounding(),
        }
        if resumable:
            training |= {"losses": self.losses, "scaler": self.stepper.scaler.state_dict()}
            tensors["state"] = self.stepper.state()
        save_checkpoint(folder, self.runner.model.spec, tensors, training)

    def _resume(self, out: Path) -> None:
        checkpoint = Checkpoint.open(out)
        stored = checkpoint.training
        if stored.get("recipe") != self.recipe:
            raise InputError(f"{out} holds a checkpoint trained with other settings or data.")
        self.runner.model.load_weights(checkpoint.tensors("weights"), out)
        self.step = self.saved = stored["step"]
        self.seconds = stored["seconds"]
        self.curve = stored["curve"]
        if "state" not in checkpoint.files:  # The run has finished.
            return
        if stored.get("rounding") != self._rounding():
            print(
                f"{out} was trained with {stored.get('rounding', 'an earlier trainer')}, and goes "
                f"on with {self._rounding()}. Its weights will differ from an unbroken run's.",
                file=sys.stderr,
            )
        self.losses = stored["losses"]
        self.stepper.scaler.load_state_dict(stored["scaler"])
        self.stepper.load_state(checkpoint.tensors("state"))
