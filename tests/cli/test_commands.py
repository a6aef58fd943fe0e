import json
import shlex
import subprocess
import sys

import pytest

import lens_arith as la
from lens_arith.cli.parser import build_parser

COMMANDS = dict(build_parser()._subparsers._group_actions[0].choices)
del COMMANDS["run"]  # Its flags come from the registry, and test_run.py covers them.


def test_help_and_bad_files_do_not_load_torch(tmp_path):
    (tmp_path / "bad.txt").write_text("1+1\n(2+3\n")
    bad = str(tmp_path / "bad.txt")
    code = f"""
import contextlib, sys
from lens_arith.cli.main import main
for words in [[], *([name] for name in {list(COMMANDS)})]:
    with contextlib.suppress(SystemExit):
        main([*words, "--help"])
for name in "evaluate", "ablate", "patch", "probe", "circuit":
    assert main([name, "--data", {bad!r}]) == 2
assert main(["ablate", "--reference", {bad!r}]) == 2
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("usage: lens-arith") == len(COMMANDS) + 1
    assert done.stderr.count("bad.txt, line 2") == 6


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
        ("circuit --n 12 --site mlp_out --change operand --search gradient --steps 1", 10),
        (
            "circuit --template {a}+{b}= --field a=1..9 b=1..4 --site mlp_out --search mask "
            "--steps 4 --positions a -1 --per-position",
            18,
        ),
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


def test_probe_is_told_how_to_read_a_list_label(tmp_path, cli):
    for flag, meant in ("--per-character", True), ("--no-per-character", False):
        examples = la.tasks.arithmetic(40, depth=0, n_operands=3)
        lines = [
            {"prompt": e.prompt, "answer": e.answer, "big": [float(c > "4") for c in e.prompt]}
            for e in examples
            if len(e.prompt) == 6
        ]
        (data := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, lines)))
        out = tmp_path / str(meant)
        command = "probe --label big --layers 0 --no-untrained"
        status, _, err = cli(*command.split(), flag, "--data", data, "--out", out)
        assert status == 0, err
        settings = la.load_result(out / "results" / "probe.json").provenance["settings"]
        assert settings["per_character"] is meant
