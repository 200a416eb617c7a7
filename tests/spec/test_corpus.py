"""The specification, its schema and its corpus agree with each other."""

import json
import posixpath
import re
import subprocess
import sys

import pytest
from safetensors import deserialize
from xxhash import xxh3_64_hexdigest

from shardfmt.format.dtypes import BY_CODE
from tools.conformance import corpus
from tools.conformance.generate.__main__ import generate, generate_1_1
from tools.conformance.run import SCHEMA

HOMES = {case["name"]: home for home in (corpus.CORPUS, corpus.CORPUS_1_1) for case in corpus.cases(home)}
CASES = corpus.cases() + corpus.cases(corpus.CORPUS_1_1)
VALID = [case for case in CASES if "content" in case]
PAGES = {page.name: page.read_text() for page in corpus.SPEC.glob("*.md")}
# A run folder is no checkpoint, so its rules have a corpus of their own.
FORMAT_TEXT = "\n".join(text for name, text in sorted(PAGES.items()) if name != "run-folder.md")
RULES = re.findall(r"^- \*\*([A-Z]+-[0-9]+)(†?)\*\*", FORMAT_TEXT, re.MULTILINE)


def manifest_of(case):
    files = corpus.files_of(case["name"], HOMES[case["name"]])
    return files[posixpath.join(case.get("checkpoint", ""), "manifest.json")]


@pytest.mark.parametrize("home", [corpus.CORPUS, corpus.CORPUS_1_1], ids=lambda home: home.name)
def test_the_corpus_is_frozen(home):
    assert corpus.digest(home) == (corpus.SPEC / f"{home.name}.sha256").read_text().strip()


@pytest.mark.parametrize(("home", "make"), [(corpus.CORPUS, generate), (corpus.CORPUS_1_1, generate_1_1)])
def test_the_generator_makes_the_corpus(home, make):
    cases = corpus.cases(home)
    folders = {f"{folder.parent.name}/{folder.name}" for folder in home.glob("*/*")}
    assert sorted(folders) == sorted(case["name"] for case in cases)
    for case, (record, files) in zip(cases, make(), strict=True):
        assert json.loads(json.dumps(record)) == case
        same = files == corpus.files_of(case["name"], home)  # too large for pytest to show a difference
        assert same, case["name"]


def test_no_two_cases_share_a_name():
    assert len(HOMES) == len(CASES)


def test_the_generator_and_the_runner_do_not_use_shardfmt():
    code = (
        "import sys, tools.conformance.generate.__main__, tools.conformance.run;"
        "sys.exit(bool({'shardfmt', 'torch'} & sys.modules.keys()))"
    )
    subprocess.run([sys.executable, "-c", code], cwd=corpus.SPEC.parent, check=True)


def test_each_rule_that_a_file_can_break_has_a_case():
    assert {rule for rule, mark in RULES if mark} == {case["rule"] for case in CASES if "rule" in case}


def test_rules_are_numbered_in_order_and_references_lead_to_them():
    numbers = {}
    for rule, _ in RULES:
        numbers.setdefault(rule.split("-")[0], []).append(int(rule.split("-")[1]))
    for listed in numbers.values():
        assert listed == list(range(1, len(listed) + 1))
    cited = re.findall(rf"\b(?:{'|'.join(numbers)})-[0-9]+", "\n".join(PAGES.values()))
    assert set(cited) == {rule for rule, _ in RULES}


def test_links_lead_somewhere():
    for name, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
            assert (corpus.SPEC / (target or name)).exists(), (name, target)
            headings = re.findall(r"^#+ (.*)", PAGES.get(target or name, ""), re.MULTILINE)
            anchors = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
            assert not anchor or anchor in anchors, (name, target, anchor)


def test_valid_cases_cover_every_dtype_tag_and_member():
    manifests = [manifest_of(case).rstrip().decode() for case in VALID]
    keys = set(re.findall(r'"([$\w]+)":', "".join(manifests)))
    assert {tensor["dtype"] for case in VALID for tensor in case["content"]["tensors"]} == BY_CODE.keys()
    tags = set(re.findall(r"`(\$\w+)`", PAGES["values.md"]))
    assert tags == SCHEMA.schema["$defs"]["value"]["else"]["properties"].keys()
    assert tags | set(_members(SCHEMA.schema)) <= keys


def _members(schema):
    if isinstance(schema, dict):
        yield from schema.get("properties", ())
        yield from _members(list(schema.values()))
    elif isinstance(schema, list):
        for inner in schema:
            yield from _members(inner)


def test_the_hash_is_the_one_that_the_terms_describe():
    assert f"The hash of no bytes is `{xxh3_64_hexdigest(b'')}`" in PAGES["README.md"]


@pytest.mark.parametrize("case", VALID, ids=lambda case: case["name"])
def test_valid_cases_meet_the_schema_and_open_in_safetensors(case):
    files = corpus.files_of(case["name"], HOMES[case["name"]])
    manifest = json.loads(manifest_of(case))
    SCHEMA.validate(manifest)
    features = manifest["required_features"]
    for record in manifest["files"]:
        if "coded" in record and "coded" in features:  # such a file is no safetensors file
            continue
        is_shared = record.get("shared") and "shared" in features
        folder = "" if is_shared else case.get("checkpoint", "")
        table = dict(deserialize(files[posixpath.join(folder, record["path"])]))["__checksums__"]["data"]
        assert xxh3_64_hexdigest(table) == record["table_hash"]


def test_the_schema_refuses_faults_of_form():
    SCHEMA.check_schema(SCHEMA.schema)
    formal = {"MAN-3", "MAN-4", "MAN-6", "MAN-7", "MAN-8", "NAME-1", "TYPE-1", "TYPE-2", "VAL-1"}
    formal |= {"VER-2", "VER-3", "COD-2", "COD-3"}
    also = {"invalid/cod-4-table-size", "invalid/cod-12-not-coded", "invalid/cod-14-in-another-step"}
    for case in CASES:
        if case["name"] == "invalid/man-4-float-index":  # to a schema, 0.0 is 0
            continue
        if case.get("rule") in formal or case["name"] in also:
            assert not SCHEMA.is_valid(json.loads(manifest_of(case))), case["name"]
