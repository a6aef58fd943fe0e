"""One step of training: the loss, its gradients and the update."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from lens_arith.models.runner import Runner
from lens_arith.training.auxiliary import Lesson, Readouts
from lens_arith.training.config import Training
from lens_arith.training.optimizers import build_optimizers
from lens_arith.training.packing import IGNORED, Group, PrefixTree
from lens_arith.training.twin import Twin

# Tokens times parameters: about 3,000 steps of the pilot.
_WORTH_COMPILING = 4e12

Part = Group | PrefixTree | Lesson
Stream = Callable[[int], Sequence[Part]]
"""A step's batch, in one or more parts."""


class Stepper:
    """Holds the optimizers."""

    def __init__(self, runner: Runner, settings: Training, dtype: torch.dtype) -> None:
        self.runner = runner
        self.settings = settings
        self.dtype = dtype
        self.weights: dict[str, Tensor] = runner.model.weights()
        self.readouts: Readouts | None = None
        self.scaffold: dict[str, Tensor] = {}  # Trained with the model, but no part of it.
        if settings.auxiliary:
            self.readouts = Readouts(settings.auxiliary, runner.model.cfg.d_model, runner.device)
            self.scaffold = self.readouts.weights
        self.trained = self.weights | self.scaffold
        self.optimizers = build_optimizers(self.trained, settings.optimizer, dtype)
        self.scaler = torch.amp.GradScaler(runner.device.type, enabled=dtype == torch.float16)
        self.twin: Twin | None = None

    def prepare(self, first: Part, steps: int) -> None:
        """Compile for the run's first batch, so that a resumed run rounds as an unbroken one."""
        if isinstance(first, Group):
            return
        if isinstance(first, Lesson):
            first = first.tree
        auxiliary = self.settings.auxiliary
        self.twin = Twin(self.runner.model, auxiliary.layers if auxiliary else ())
        wanted = self.settings.compile
        if wanted is None:
            parameters = sum(weight.numel() for weight in self.weights.values())
            wanted = steps * len(first.tokens) * parameters > _WORTH_COMPILING
        if wanted:
            with self._autocast():
                self.twin.compile(first)

    @torch.no_grad()
    def total_loss(self, parts: Sequence[Part]) -> float:
        return sum(self._losses(part)[0].item() for part in parts)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.runner.device.type, self.dtype, self.dtype != torch.float32)

    def _losses(self, part: Part) -> tuple[Float[Tensor, ""], Float[Tensor, ""] | float]:
        """The sum of the cross-entropies of the part's targets, and its auxiliary loss."""
        if isinstance(part, Group):
            return self._recurrent_loss(part), 0.0
        assert self.twin, "prepare comes first"
        with self._autocast():
            loss, streams = self.twin(part.tree if isinstance(part, Lesson) else part)
        if self.readouts and isinstance(part, Lesson):
            return loss, self.readouts.loss(streams, part)
        return loss, 0.0

    def _recurrent_loss(self, part: Group) -> Float[Tensor, ""]:
        model = self.runner.model
        with self._autocast():
            model.train()
            try:
                hidden = self.runner.run(part.tokens, keep=part.targets.shape[1])
                # With a large vocabulary, most of a step's work is in the logits.
                scored = part.targets != IGNORED
                logits = model.ln_final(hidden[scored][None])[0] @ model.W_U
            finally:
                model.eval()
        targets = part.targets[scored].to(logits.device)
        return F.cross_entropy(logits.float(), targets, reduction="sum")

    def __call__(self, parts: Sequence[Part], rate: float) -> float:
        """Learn from a batch. Returns its mean loss, without the auxiliary one."""
        targets = sum(int((part.targets != IGNORED).sum()) for part in parts)
        total = 0.0
        for part in parts:
            summed, auxiliary = self._losses(part)
            loss = summed / targets
            self.scaler.scale(loss + auxiliary).backward()
            total += loss.item()
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(self.trained.values(), self.settings.optimizer.clip)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        return total

    def state(self) -> dict[str, Tensor]:
        """The optimizers' tensors, each named optimizer/weight/key, and the readouts."""
        return self.scaffold | {
            f"{i}/{index}/{key}": value
            for i, optimizer in enumerate(self.optimizers)
            for index, state in optimizer.state_dict()["state"].items()
            for key, value in state.items()
        }

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        states = [optimizer.state_dict() for optimizer in self.optimizers]
        for name, value in tensors.items():
            if name in self.scaffold:
                self.scaffold[name].detach().copy_(value)
                continue
            i, index, key = name.split("/")
            states[int(i)]["state"].setdefault(int(index), {})[key] = value
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(state)
