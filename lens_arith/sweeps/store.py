"""A sweep's folder. Every file in it is written whole or not at all."""

import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from lens_arith.errors import InputError, warn
from lens_arith.results import Result, load_result
from lens_arith.storage import atomic, read_stamped, stamp, write_bytes, write_json, write_text

VERSION = 1
INDEX = "sweep.json"


class Store:
    """`jobs/KEY.json` is a finished job's result, and `pieces/KEY/` an unfinished one's work."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder / ".lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            warn(f"Another run is using {self.folder}. This one waits, then reuses its work.")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def index(self) -> dict[str, Any]:
        return read_stamped(self.folder / INDEX, "sweep", VERSION)

    def begin(self, sweep: dict[str, Any], jobs: Sequence[dict[str, Any]], force: bool) -> None:
        """Finished jobs are named by their content, so they stay even when the sweep changes."""
        earlier = self.index() if (self.folder / INDEX).exists() else {}
        summaries = [
            self.folder / name for name in ("results.parquet", "results.csv", "report.html")
        ]
        if not force and (
            earlier["sweep"] != sweep if earlier else any(map(Path.exists, summaries))
        ):
            raise InputError(
                f"{self.folder} holds a run with other settings. Choose another folder, or use "
                "--force (force=True), which keeps the jobs that the two have in common."
            )
        if earlier.get("jobs") != list(jobs):
            for path in summaries:  # They would be stale.
                path.unlink(missing_ok=True)
        for path in [*self.folder.glob(".*.partial"), *self.folder.glob("jobs/.*.partial")]:
            path.unlink()
        write_json(self.folder / INDEX, stamp("sweep", VERSION) | {"sweep": sweep, "jobs": jobs})

    def _result(self, key: str) -> Path:
        return self.folder / "jobs" / f"{key}.json"

    def has(self, key: str) -> bool:
        return self._result(key).exists()

    def pieces(self, key: str) -> list[bytes]:
        return [path.read_bytes() for path in sorted((self.folder / "pieces" / key).glob("*.npz"))]

    def add_pieces(self, key: str, packed: bytes) -> None:
        if not self.has(key):
            write_bytes(self.folder / "pieces" / key / f"{uuid.uuid4().hex}.npz", packed)

    def finish(self, key: str, result: str) -> None:
        write_text(self._result(key), result)
        shutil.rmtree(self.folder / "pieces" / key, ignore_errors=True)

    def finished(self) -> Iterator[tuple[dict[str, Any], Result]]:
        """Each finished job's place in the grid, and its result."""
        for job in self.index()["jobs"]:
            if self.has(job["key"]):
                yield job["columns"], load_result(self._result(job["key"]))

    def write_table(self) -> pd.DataFrame:
        tables = []
        keys: dict[str, None] = {}
        for columns, result in self.finished():
            # A grid key that the result has too, as `site` may be, is the result's.
            own = {key: value for key, value in columns.items() if key not in result.table}
            tables.append(result.table.astype(dict.fromkeys(result.keys, object)).assign(**own))
            keys |= dict.fromkeys([*columns, *result.keys])
        table = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame({"value": []})
        table = table.assign(**{key: _one_type(table[key]) for key in keys})
        table = table[[*keys, *(name for name in table if name not in keys)]]
        with atomic(self.folder / "results.parquet") as scratch:
            table.to_parquet(scratch, index=False)
        return table


def _one_type(column: pd.Series) -> pd.Series:
    """Integers stay integers where some rows lack them. Indices mixed with names become text."""
    typed = column.convert_dtypes()
    if typed.dtype in (object, "string"):
        return column.map(str, na_action="ignore").infer_objects()
    return typed if typed.hasnans else typed.astype(typed.dtype.numpy_dtype)
