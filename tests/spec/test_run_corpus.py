"""The rules of the run folder and their corpus agree with each other."""

import json
import re

from tools.conformance import corpus
from tools.conformance.generate import runs
from tools.conformance.run import SCHEMA

CASES = corpus.cases(corpus.RUN_CORPUS)
RULES = re.findall(r"^- \*\*(RUN-[0-9]+)(†?)\*\*", (corpus.SPEC / "run-folder.md").read_text(), re.MULTILINE)


def test_the_corpus_is_frozen():
    assert corpus.digest(corpus.RUN_CORPUS) == (corpus.SPEC / "corpus-runs.sha256").read_text().strip()


def test_the_generator_makes_the_corpus():
    stored = sorted(f"runs/{folder.name}" for folder in corpus.RUN_CORPUS.glob("runs/*"))
    assert stored == sorted(case["name"] for case in CASES)
    for case, (record, files) in zip(CASES, runs.cases(), strict=True):
        assert json.loads(json.dumps(record)) == case
        assert files == corpus.files_of(case["name"], corpus.RUN_CORPUS)


def test_each_rule_that_is_marked_has_a_case():
    assert {rule for rule, mark in RULES if mark} == {rule for case in CASES for rule in case["rules"]}


def test_rules_are_numbered_in_order_and_references_lead_to_them():
    assert [rule for rule, _ in RULES] == [f"RUN-{number}" for number in range(1, len(RULES) + 1)]
    text = "".join(page.read_text() for page in corpus.SPEC.glob("*.md"))
    assert set(re.findall(r"\bRUN-[0-9]+", text)) == {rule for rule, _ in RULES}


def test_a_step_of_a_run_is_an_ordinary_checkpoint():
    SCHEMA.validate(json.loads(corpus.files_of("runs/latest", corpus.RUN_CORPUS)["run/step-9/manifest.json"]))
