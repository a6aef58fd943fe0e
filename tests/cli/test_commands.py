import json
import shlex
import subprocess
import sys

import pytest

import lens_arith as la
from lens_arith.cli.parser import build_parser

COMMANDS = build_parser()._subparsers._group_actions[0].choices


def test_import_and_help_do_not_load_torch():
    code = (
        "import sys, lens_arith.cli.main as m; m.build_parser().format_help(); sys.exit('torch' "
        "in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("name", COMMANDS)
def test_each_commands_help_has_a_valid_example(name):
    example = COMMANDS[name].format_help().partition("example:\n  lens-arith ")[2]
    assert build_parser().parse_args(shlex.split(example)).command == name


def test_every_public_name_resolves():
    assert all(getattr(la, name) is not None for name in la.__all__)


@pytest.mark.parametrize(
    ("command", "rows"),
    [
        ("evaluate --n 30 --by depth", 3),
        ("ablate --n 10 --layer 1 --method zero", 4),
        ("patch --n 10 --site resid_pre --positions changed -1 --per-position", 8),
        ("probe --n 30 --layers 0 1", 2),
        ("attention --prompt (3+4)*5= --layers 0", 4),
        ("circuit --n 20 --site mlp_out", 10),
        ("data --num-train 10 --num-val 5 --num-test 5 --max-depth 3", 3),
    ],
)
def test_commands_print_records_and_write_a_report(tmp_path, cli, command, rows):
    status, out, _ = cli(*command.split(), "--out", tmp_path, "--json")
    assert status == 0 and len(json.loads(out)) == rows
    assert (tmp_path / "report.html").read_text().startswith("<!doctype html>")


def test_mistakes_leave_existing_output_whole(tmp_path, cli):
    def files():
        return {path: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}

    command = ["ablate", "--out", tmp_path / "out", "--layers", 0]
    assert cli(*command, "--n", 10)[0] == 0
    (tmp_path / "out" / "results" / "notes.txt").write_text("mine")
    (tmp_path / "bad.txt").write_text("1+1\n(2+3\n")
    (tmp_path / "long.txt").write_text("1+" * 20 + "1")
    (tmp_path / "broken.pt").write_bytes(b"PK\x03\x04")
    before = files()
    for extra, cause in [
        (["--n", 11], "other settings (data)"),
        (["--force", "--heads", 9], "Head 9 is out of range"),
        (["--force", "--data", tmp_path / "bad.txt"], "bad.txt, line 2"),
        (["--force", "--data", tmp_path / "long.txt"], "longer than the model's context"),
        (["--force", "--model", tmp_path / "broken.pt"], "broken checkpoint"),
    ]:
        status, out, err = cli(*command, *extra)
        assert (status, out) == (2, "") and cause in err and "Traceback" not in err
        assert files() == before
    assert cli(*command, "--n", 11, "--force")[0] == 0
    assert (tmp_path / "out" / "results" / "notes.txt").read_text() == "mine" and files() != before
