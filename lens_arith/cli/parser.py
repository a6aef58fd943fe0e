"""The parser of the whole command line."""

import argparse

from lens_arith import __version__
from lens_arith.cli.usage import analyses, integers, studies, sweeps, training


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lens-arith",
        description="Find out how models compute with numbers.",
        epilog="Start with: lens-arith demo --out runs/demo",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"lens-arith {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for group in studies, training, analyses, sweeps, integers:
        group.add(commands)
    return parser
