"""shardfmt passes the conformance suite, and implementations with a fault do not."""

import re
import shlex
import sys

import pytest

from tools.conformance import corpus
from tools.conformance.run import SHARDFMT, applies, main

pytestmark = pytest.mark.slow

ALL_CASES = corpus.cases() + corpus.cases(corpus.CORPUS_1_1)

# Answers from the corpus's own records, and so passes until it is given a fault.
IMPOSTOR = """
import json, os, shutil, sys, time
from tools.conformance import corpus

def answer(request):
    if request["op"] == "roles":
        return {"ok": ["reader", "resharder"]}
    if request["op"] == "reshard":
        shutil.copytree(request["path"], request["destination"])
        return {"ok": None}
    folder = os.path.dirname(request["path"])
    (case,) = [case for case in corpus.cases() if case["name"].split("/")[1] in os.listdir(folder)]
    if request["op"] == "shard":
        asked = {key: item for key, item in request.items() if key not in ("op", "path")}
        return next(shard["answer"] for shard in case["shards"] if shard | asked == shard)
    return {"ok": case["content"]} if "content" in case else {"error": case["outcome"]}

for line in sys.stdin:
    request = json.loads(line)
    text = json.dumps(answer(request))
    if request["op"] != "roles":
        exec(sys.argv[1])
    print(text, flush=True)
"""


@pytest.fixture(autouse=True)
def _in_the_repository(monkeypatch):
    monkeypatch.chdir(corpus.SPEC.parent)


def _impostor(fault="pass"):
    return [sys.executable, "-c", IMPOSTOR, fault]


def test_shardfmt_passes_in_every_role(capsys):
    judge = shlex.join([sys.executable, "-m", "tools.second_reader"])
    status = main(["--large", "--judge", judge, "--", *SHARDFMT])
    cases = ALL_CASES
    counts = {
        "reader": len(cases) + 1,
        "resharder": sum(bool(case.get("reshards")) for case in cases),
        "writer": sum(bool(case.get("writable")) for case in cases),
        "tensor-reader": sum(applies("tensor-reader", case) for case in cases) + 1,
    }
    for role in ("run-reader", "run-pruner", "run-writer", "run-nodes"):
        counts[role] = sum(case["role"] == role for case in corpus.cases(corpus.RUN_CORPUS))
    assert capsys.readouterr().out.splitlines() == [
        f"{role}: {n} of {n} cases passed" for role, n in counts.items()
    ]
    assert status == 0


@pytest.mark.parametrize(
    ("case", "fault", "complaint"),
    [
        ("valid/one-tensor", """text = text.replace('"data": "', '"data": "0')""", "['data'] is"),
        ("valid/values", "text = text.replace('true', '1')", "is 1, and should be true"),
        (
            "valid/padded",
            "text = text.replace('0000', 'a5a5') if request['op'] == 'shard' else text",
            "to shard",
        ),
        ("valid/empty", """text = '{"error": "damaged"}'""", "gave the error 'damaged'"),
        ("invalid/ver-3-major", "text = text.replace('too_new', 'damaged')", "gave the error 'damaged'"),
        ("invalid/lay-9-hole", """text = '{"ok": null}'""", 'should be {"error": "damaged"}'),
        ("valid/empty", "text = 'hello'", "is no answer"),
        ("valid/empty", "sys.exit(3)", "ended or fell silent"),
    ],
)
def test_a_reader_with_a_fault_fails(capsys, case, fault, complaint):
    arguments = ["--role", "reader", "--case", case, "--"]
    assert main([*arguments, *_impostor()]) == 0
    assert main([*arguments, *_impostor(fault)]) == 1
    assert complaint in capsys.readouterr().out


def test_a_process_that_hangs_fails_its_case_and_is_replaced(capsys):
    fault = "time.sleep(600 * request['path'].endswith('hole'))"
    assert main(["--timeout", "3", "--case", "invalid/lay-9-*", "--", *_impostor(fault)]) == 1
    assert capsys.readouterr().out.splitlines() == [
        "FAIL reader invalid/lay-9-hole: the process ended or fell silent",
        "reader: 2 of 3 cases passed",
    ]


def test_a_resharder_that_only_copies_fails(capsys):
    judge = shlex.join(_impostor("""text = text.replace('["tp", 3]', '["tp", 1]')"""))  # excuses the mesh
    assert main(["--role", "resharder", "--case", "valid/splits", "--judge", judge, "--", *_impostor()]) == 1
    assert "the rules['chunk'][0]['size'] is 3, and should be 1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--role", "writer", "--", *_impostor()], "does not offer the role writer"),
        (["--case", "nothing", "--", *_impostor()], "no case"),
        (["--format", "1.0", "--case", "valid/coded-*", "--", *_impostor()], "no case"),
        (["--format", "1.0", "--case", "runs/damaged-base", "--", *SHARDFMT], "no case"),
        (["--", "/no/such/program"], "cannot be started"),
    ],
)
def test_testing_nothing_is_no_pass(capsys, arguments, complaint):
    assert main(arguments) == 1
    assert complaint in capsys.readouterr().out


def _tensor_reader(fault="pass"):
    """The small reader, after `fault` has edited its `source`."""
    program = f"source = open('tools/tensor_reader.py').read(); {fault}; exec(source)"
    return [sys.executable, "-c", program]


def test_the_small_reader_passes_the_level_tensors_only(capsys):
    assert main(["--large", "--", *_tensor_reader()]) == 0
    count = sum(applies("tensor-reader", case) for case in ALL_CASES) + 1
    assert capsys.readouterr().out == f"tensor-reader: {count} of {count} cases passed\n"


def test_only_the_large_case_shows_an_offset_of_32_bits(capsys):
    fault = "source = source.replace('seek(len(head) + start)', 'seek((len(head) + start) % 2**32)')"
    assert main(["--large", "--", *_tensor_reader(fault)]) == 1
    failures = [line for line in capsys.readouterr().out.splitlines() if line.startswith("FAIL")]
    assert [line.split()[2] for line in failures] == ["large/past-4-gib:"]


@pytest.mark.parametrize(
    ("case", "deed", "complaint"),
    [
        ("runs/holds", "pass", "should be gone"),
        ("runs/holds", "[shutil.rmtree(f'{path}/step-{n}') for n in (1, 2)]", "step-1/data-.* was deleted"),
        (
            "runs/other-notice",
            "[shutil.rmtree(f'{path}/{n}') for n in ('step-1', 'unfinished')]",
            "deletion was",
        ),
        ("runs/first-save", "result = 'step-0'", "cannot be read"),
    ],
)
def test_a_program_that_mistreats_a_run_fails(capsys, case, deed, complaint):
    program = f"""
import json, shutil, sys
for request in map(json.loads, sys.stdin):
    path, result = request.get("path"), None
    if path:
        {deed}
    print(json.dumps({{"ok": result if path else ["run-pruner", "run-writer"]}}), flush=True)
"""
    assert main(["--case", case, "--", sys.executable, "-c", program]) == 1
    assert re.search(complaint, capsys.readouterr().out)
