"""Download the OEIS into the user's cache."""

import gzip
import os
import shutil
import sys
import urllib.request
import zlib
from http.client import HTTPException
from pathlib import Path

import platformdirs
from tqdm.auto import tqdm

from lens_arith.errors import InputError
from lens_arith.storage import atomic

CREDIT = (
    "Sequence data: The On-Line Encyclopedia of Integer Sequences, © The OEIS Foundation Inc., "
    "CC BY-SA 4.0."
)


def download() -> Path:
    """The cached `stripped.gz`, with `names.gz` beside it. `LENS_ARITH_OEIS_URL` names a mirror."""
    folder = Path(
        os.environ.get("LENS_ARITH_CACHE") or platformdirs.user_cache_dir("lens-arith"), "oeis"
    )
    print(CREDIT, file=sys.stderr)
    for name in "names.gz", "stripped.gz":
        if not (folder / name).exists():
            _fetch(
                f"{os.environ.get('LENS_ARITH_OEIS_URL', 'https://oeis.org')}/{name}", folder / name
            )
    return folder / "stripped.gz"


def _fetch(url: str, path: Path) -> None:
    request = urllib.request.Request(url, headers={"User-Agent": "lens-arith"})
    try:
        with atomic(path) as scratch:
            with (
                urllib.request.urlopen(request, timeout=60) as reply,
                tqdm.wrapattr(reply, "read", reply.length, desc=path.name) as counted,
                scratch.open("wb") as file,
            ):
                shutil.copyfileobj(counted, file)
            with gzip.open(scratch) as check:  # A cut or replaced download must not be cached.
                while check.read(2**20):
                    pass
    except (OSError, EOFError, HTTPException, zlib.error) as error:
        raise InputError(f"{url} could not be downloaded: {error}") from None
