"""A command's output folder, and what it prints."""

import json
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lens_arith.errors import InputError
from lens_arith.storage import as_json, read_stamped, stamp, write_json

if TYPE_CHECKING:
    import pandas as pd

RECORD = "run.json"
VERSION = 1


@dataclass(frozen=True)
class Outcome:
    records: list[dict[str, Any]]
    text: str
    status: int = 0

    @classmethod
    def of(cls, table: "pd.DataFrame", sentences: Sequence[str] = (), status: int = 0) -> "Outcome":
        records = json.loads(table.to_json(orient="records", double_precision=15))
        shown = table.to_string(index=False, max_rows=200, float_format="{:.4g}".format, na_rep="")
        return cls(records, "\n\n".join(sentences) or shown, status)


class Output:
    """`--out`, which remembers the settings that filled it.

    `owns` are the patterns of what the command writes there. Nothing else is ever touched.
    """

    def __init__(self, args: Namespace, settings: dict[str, Any], owns: Sequence[str]) -> None:
        self.folder, self.owns = Path(args.out), list(owns)
        self.settings = as_json({"command": args.command, **settings})
        if self.folder.exists() and not self.folder.is_dir():
            raise InputError(f"--out {self.folder} is a file, not a folder.")
        record = self.folder / RECORD
        self.earlier = read_stamped(record, "run", VERSION) if record.exists() else {}
        before = self.earlier.get("settings", {})
        self.same = before == self.settings and not args.force
        if not (self.same or args.force):
            changed = [k for k in self.settings | before if before.get(k) != self.settings.get(k)]
            if self.earlier:
                raise InputError(
                    f"{self.folder} holds a run with other settings ({', '.join(changed)}). "
                    "Choose another --out, or replace it with --force."
                )
            if found := self._files(self.owns):
                raise InputError(
                    f"{found[0]} exists. Choose another --out, or replace it with --force."
                )

    def _files(self, patterns: Sequence[str]) -> list[Path]:
        inside = (p for p in patterns if ".." not in p and not Path(p).is_absolute())
        return [path for pattern in dict.fromkeys(inside) for path in self.folder.glob(pattern)]

    def reused(self) -> Outcome | None:
        """The earlier run's outcome, if it had these settings, finished, and is still all there."""
        if not (self.same and self.earlier.get("outcome")):
            return None
        if not all((self.folder / name).exists() for name in self.earlier["files"]):
            return None
        print(f"Reusing the finished run in {self.folder}.", file=sys.stderr)
        return Outcome(**self.earlier["outcome"])

    def begin(self) -> None:
        """Clear away a run that is being replaced, and claim the folder."""
        inside = {
            name
            for name in self._contents([*self.earlier.get("owns", []), *self.owns])
            if "/" in name
        }
        # Files that a user keeps in a folder such as results/ are theirs.
        if self.earlier and not self.earlier["outcome"]:
            self.foreign = set(self.earlier.get("foreign", []))
        else:
            self.foreign = inside - set(self.earlier.get("files", []))
        if not self.same:
            for name in self._contents([*self.earlier.get("owns", []), *self.owns]) - self.foreign:
                (self.folder / name).unlink()
        self._record(None)

    def _contents(self, patterns: Sequence[str]) -> set[str]:
        found = (p for path in self._files(patterns) for p in (path, *path.rglob("*")))
        return {path.relative_to(self.folder).as_posix() for path in found if path.is_file()}

    def finish(self, outcome: Outcome) -> Outcome:
        self._record(outcome)
        print(f"Wrote {self.folder / 'report.html'}", file=sys.stderr)
        return outcome

    def replace(self, write: Callable[[Path], None], outcome: Outcome) -> Outcome:
        """Have `write` fill a scratch folder, so that a failure leaves the earlier output whole."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder, prefix=".partial-") as scratch:
            write(Path(scratch))
            self.same = False
            self.begin()
            for path in [path for path in Path(scratch).rglob("*") if path.is_file()]:
                target = self.folder / path.relative_to(scratch)
                target.parent.mkdir(exist_ok=True)
                path.replace(target)
        return self.finish(outcome)

    def _record(self, outcome: Outcome | None) -> None:
        files = sorted(self._contents(self.owns) - self.foreign)
        record = {
            "settings": self.settings,
            "owns": self.owns,
            "files": files,
            "foreign": sorted(self.foreign),
        }
        write_json(
            self.folder / RECORD,
            stamp("run", VERSION) | record | {"outcome": outcome and asdict(outcome)},
        )
