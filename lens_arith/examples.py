"""One problem, as text. An example knows nothing about tokens."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from lens_arith.errors import InputError, quoted, unknown
from lens_arith.storage import digest


@dataclass(frozen=True)
class Example:
    """A prompt, with its answer, named character spans `(start, end)` and labels."""

    prompt: str
    answer: str | None = None
    spans: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    labels: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.prompt, str) or not self.prompt:
            raise InputError(f"A prompt must be text and not empty, got {self.prompt!r}.")
        if isinstance(self.answer, Integral):
            object.__setattr__(self, "answer", str(self.answer))
        if self.answer is not None and (not isinstance(self.answer, str) or not self.answer):
            raise InputError(
                f"The answer to {quoted(self.prompt)} must be text or an integer, and not "
                f"empty, got {self.answer!r}."
            )
        for name, (start, end) in self.spans.items():
            if not 0 <= start < end <= len(self.prompt):
                raise InputError(
                    f"Span {name!r} = ({start}, {end}) is empty or outside {quoted(self.prompt)}."
                )

    def label(self, name: str) -> Any:
        if name not in self.labels:
            raise InputError(f"{quoted(self.prompt)}: {unknown('label', name, self.labels)}")
        return self.labels[name]


Examples = str | Example | Iterable[str | Example]


def as_examples(examples: Examples) -> list[Example]:
    """Accept one or many examples or bare prompts."""
    items = [examples] if isinstance(examples, str | Example) else list(examples)
    if not items:
        raise InputError("No examples were given.")
    for item in items:
        if not isinstance(item, str | Example):
            raise InputError(
                f"Expected examples or prompts, got a {type(item).__name__}. "
                "la.read_examples turns files and datasets into examples."
            )
    return [Example(item) if isinstance(item, str) else item for item in items]


def data_hash(examples: Sequence[Example]) -> str:
    return digest([digest([e.prompt, e.answer, dict(e.spans), dict(e.labels)]) for e in examples])
