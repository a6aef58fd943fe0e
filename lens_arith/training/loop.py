"""The training loop. Killed and run again, it reaches the weights of an unbroken run."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import tqdm

from lens_arith.errors import InputError
from lens_arith.models.checkpoints import INDEX, Checkpoint, save_checkpoint
from lens_arith.models.runner import Runner
from lens_arith.training.config import Training
from lens_arith.training.optimizers import build_optimizers, learning_rate
from lens_arith.training.streams import IGNORED, Group, Stream

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def _precision(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return _DTYPES[name]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported() else torch.float16
    # Without hardware for it, bf16 is many times slower than fp32.
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


class Trainer:
    """Trains `runner.model` on `stream`, with checkpoints in `out`.

    `recipe` is stored with them, and must be the same for a run to resume.
    """

    def __init__(
        self, runner: Runner, stream: Stream, settings: Training, out: Path, recipe: dict[str, Any]
    ) -> None:
        self.runner, self.stream, self.settings = runner, stream, settings
        self.out, self.recipe = out, recipe
        self.weights: dict[str, Tensor] = runner.model.weights()
        self.optimizers = build_optimizers(self.weights, settings.optimizer)
        self.dtype = _precision(settings.precision, runner.device)
        self.scaler = torch.amp.GradScaler(runner.device.type, enabled=self.dtype == torch.float16)
        self.step, self.seconds = 0, 0.0
        self.curve: list[dict[str, float]] = []
        self.losses: list[float] = []

    def fit(self, steps: int, seed: int, validate: Callable[[], dict[str, float]]) -> None:
        settings, device = self.settings, self.runner.device
        if (self.out / INDEX).exists():
            self._resume()
        elif 0 in settings.snapshots:
            self._save(self.out / "snapshots" / "step-0", resumable=False)
        bar = tqdm(total=steps, initial=self.step, desc="train", unit="step", mininterval=1)
        with bar, torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            while self.step < steps:
                began = time.perf_counter()
                torch.manual_seed(hash((seed, self.step)))  # Dropout's draws, too, must resume.
                self._update(self.stream(self.step), steps)
                self.step += 1
                self.seconds += time.perf_counter() - began
                bar.update()
                if self.step % settings.eval_interval == 0 or self.step == steps:
                    scores = {"loss": sum(self.losses) / len(self.losses), **validate()}
                    examples = self.step * settings.batch_size
                    self.curve.append({"step": self.step, "examples": examples, **scores})
                    self.losses = []
                    bar.set_postfix(scores)
                if self.step in settings.snapshots:
                    self._save(self.out / "snapshots" / f"step-{self.step}", resumable=False)
                if self.step % settings.save_interval == 0 or self.step == steps:
                    self._save(self.out, resumable=self.step < steps)

    def _update(self, groups: list[Group], steps: int) -> None:
        runner, device, total = self.runner, self.runner.device, 0.0
        count = sum(int((group.targets != IGNORED).sum()) for group in groups)
        runner.model.train()
        for tokens, targets in groups:
            with torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32):
                logits = runner.unembed(runner.run(tokens, keep=targets.shape[1]))
            flat = logits.flatten(0, 1).float(), targets.flatten().to(device)
            loss = F.cross_entropy(*flat, ignore_index=IGNORED, reduction="sum") / count
            self.scaler.scale(loss).backward()
            total += loss.item()
        runner.model.eval()
        if not math.isfinite(total):
            raise InputError(
                f"The loss became {total} at step {self.step}. Lower the learning rate; "
                "the last checkpoint is untouched."
            )
        self.losses.append(total)
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(self.weights.values(), self.settings.optimizer.clip)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(self.step, steps, self.settings.optimizer)
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()

    def _save(self, folder: Path, *, resumable: bool) -> None:
        tensors = {"weights": self.weights}
        training = {
            "recipe": self.recipe,
            "step": self.step,
            "examples": self.step * self.settings.batch_size,
            "seconds": round(self.seconds, 1),
            "curve": self.curve,
        }
        if resumable:
            training |= {"losses": self.losses, "scaler": self.scaler.state_dict()}
            tensors["state"] = {
                f"{i}/{index}/{key}": value
                for i, optimizer in enumerate(self.optimizers)
                for index, state in optimizer.state_dict()["state"].items()
                for key, value in state.items()
            }
        save_checkpoint(folder, self.runner.model.spec, tensors, training)

    def _resume(self) -> None:
        checkpoint = Checkpoint.open(self.out)
        stored = checkpoint.training
        if stored.get("recipe") != self.recipe:
            raise InputError(f"{self.out} holds a checkpoint trained with other settings or data.")
        self.runner.model.load_weights(checkpoint.tensors("weights"), self.out)
        self.step, self.seconds, self.curve = stored["step"], stored["seconds"], stored["curve"]
        if "state" not in checkpoint.files:
            return
        self.losses = stored["losses"]
        self.scaler.load_state_dict(stored["scaler"])
        states = [optimizer.state_dict() for optimizer in self.optimizers]
        for name, value in checkpoint.tensors("state").items():
            i, index, key = name.split("/")
            states[int(i)]["state"].setdefault(int(index), {})[key] = value
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(state)
