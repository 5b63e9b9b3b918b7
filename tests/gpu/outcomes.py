"""A pytest plugin that records each outcome at once, and the summary made from its record.

The record is whole up to the moment at which pytest is killed, as pytest's own reports are not.
"""

import json
import os
import re
from collections import Counter, defaultdict

RECORD = "STATETREE_GPU_RECORD"  # the variable that names the file
TRACEBACKS = 3  # further failures get one line each


def _record(test, outcome, text=""):
    with open(os.environ[RECORD], "a") as file:
        print(json.dumps([test.rpartition("::")[2], outcome, text]), file=file)


def pytest_collectreport(report):
    if report.failed:
        _record(report.nodeid, "FAILED", report.longreprtext)


def pytest_collection_finish(session):
    for item in session.items:
        _record(item.nodeid, "NOT RUN")


def pytest_runtest_logstart(nodeid):
    _record(nodeid, "UNFINISHED")


def pytest_runtest_logreport(report):
    if report.failed:
        _record(report.nodeid, "FAILED", report.longreprtext)
    elif report.skipped:
        _record(report.nodeid, "skipped", report.longrepr[2].removeprefix("Skipped: "))
    elif report.when == "call":
        _record(report.nodeid, "passed")


def read(file):
    """Each test's last outcome, with its text."""
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return {test: (outcome, text) for test, outcome, text in map(json.loads, lines)}


def counts(results):
    found = Counter(outcome for outcome, _ in results.values())
    return ", ".join(f"{count} {outcome}" for outcome, count in found.items()) or "NO TESTS RAN"


def _parts(test):
    name, _, case = test.removeprefix("test_").removesuffix("]").partition("[")
    return name, re.sub(r"^(cpu|cuda)(-gloo|-nccl)?-?", "", case)


def listing(results):
    """A line for each test function, which names its cases unless they all ended alike."""
    by_function = defaultdict(lambda: defaultdict(list))
    for test, (outcome, _) in results.items():
        name, case = _parts(test)
        by_function[name][outcome].append(case)
    for name, outcomes in by_function.items():
        said = [
            f"{len(cases)} {outcome}"
            + f" ({', '.join(cases)})" * (len(outcomes) > 1 and outcome != "passed")
            for outcome, cases in outcomes.items()
        ]
        yield f"  {name}: {', '.join(said)}"
    reasons = Counter(text for outcome, text in results.values() if outcome == "skipped")
    yield from (f"  Why {count} skipped: {reason}" for reason, count in reasons.items())


def shorten(text, lines=14):
    """The end of a traceback, without its carets and the folders of its files."""
    text = re.sub(r'[^\s"]*/(site-packages|checkout)/', "", text)
    kept = [line[:160] for line in text.splitlines() if line.strip(" ^~E")]
    return kept if len(kept) <= lines else [kept[0], "...", *kept[2 - lines :]]


def failures(results):
    """Failures that end in the same words, but for their numbers, are shown once."""
    alike = defaultdict(list)
    for test, (outcome, text) in results.items():
        if outcome == "FAILED":
            alike[re.sub(r"\w*\d\w*", "", "".join(shorten(text)[-2:]))].append((test, text))
    for number, ((test, text), *others) in enumerate(alike.values()):
        yield f"\nFAILED {test}" + f", and {len(others)} more like it" * bool(others)
        yield from (f"  {line}" for line in shorten(text)[0 if number < TRACEBACKS else -1 :])
