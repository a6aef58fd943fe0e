"""All that a reader has chosen, as one value, so that undoing is going back to an earlier one."""

from dataclasses import dataclass, replace

Spot = tuple[int, int | None]
"""A part's number, and a token's. None stands for every token, however many are written."""
CORRUPTED = "corrupted"
"""The method that ablates with the second prompt's values."""


@dataclass(frozen=True)
class Choices:
    prompt: str
    method: str
    corrupted: str = ""
    ablated: frozenset[Spot] = frozenset()
    alone: bool = False
    """Whether all that is outside the circuit is ablated too."""
    selected: int | None = None
    """The part whose attention or neurons are shown."""
    token: int | None = None
    """Where neurons are read. The default is the prompt's last token."""
    shaded: bool = False
    """Whether the map shows what ablating each cell costs, when there is no second prompt."""

    def toggled(self, part: int, token: int | None, length: int) -> "Choices":
        others = {spot for spot in self.ablated if spot[0] != part}
        own = {at for owner, at in self.ablated if owner == part}
        if token is None:
            own = set() if None in own else {None}
        else:
            own = set(range(length)) if None in own else own
            own ^= {token}
        return replace(self, ablated=frozenset(others | {(part, at) for at in own}))

    def within(self, length: int) -> "Choices":
        """Without the tokens that a shorter prompt lacks."""
        left = frozenset(spot for spot in self.ablated if (spot[1] or 0) < length)
        return replace(self, ablated=left, token=self.token if (self.token or 0) < length else None)
