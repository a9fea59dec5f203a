"""docs/protocol.md against the codec's tables and a running daemon."""

import os
import re
from pathlib import Path

import pytest
from link import Link
from wire_facts import QUOTAS, structure, tables

TEXT = (Path(os.environ["ATTND_SOURCE"]) / "docs/protocol.md").read_text()
FACTS = [fact.split() for fact in tables()]
NEEDS = {verb: set(names) for verb, relation, *names in FACTS if relation == "needs"}
FIELDS = [fact for fact in FACTS if fact[1] in ("takes", "gives")]


def table(heading):
    """The cells of each row of the table whose first heading is that."""
    rows = re.search(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", TEXT, re.MULTILINE)[1]
    return [row.strip("|").split("|") for row in rows.splitlines()]


def names(cell):
    return set(re.findall(r"`([\w-]+)`", cell))


@pytest.fixture
def link():
    link = Link()
    yield link
    link.socket.close()


def test_verbs():
    rows = {verb: row for row in table("Verb") for verb in names(row[0])}
    assert rows.keys() == NEEDS.keys()
    for verb, (_, arguments, _) in rows.items():
        if "An op" not in arguments:
            assert names(arguments) == {name for *key, name, _ in FIELDS if key == [verb, "takes"]}, verb
            assert names(re.split(r"\[|, and", arguments)[0]) == NEEDS[verb], verb


def test_types():
    listed = {
        (name, *names(kind)) for kind, _, cell in table("Type") for name in names(cell.split(" of one")[0])
    }
    handles = {name for name, kind in listed if kind == "handle"}
    assert listed == {(name, "handle" if name in handles else kind) for _, _, name, kind in FIELDS}


def test_words():
    listed = {(*names(name), word) for name, cell in table("Word") for word in names(cell)}
    assert listed == {(fact[0], fact[3]) for fact in FACTS if fact[1] == "may" and fact[0] != "verb"}


def test_errors():
    listed = {
        pair
        for codes, cell, _ in table("Code")
        for pair in zip(re.findall(r"\d+", codes), re.findall(r"\w+", cell), strict=True)
    }
    assert listed == {
        (fact[1], fact[3]) for fact in FACTS if fact[0] == "error" and not 13 <= int(fact[1]) <= 16
    }


def test_hello_and_the_reports(link):
    link.call("forward", **link.op())
    assert set().union(*(names(row[0]) for row in table("Limit"))) == link.hello["limits"].keys() - QUOTAS
    for message in (link.hello, link.report("status"), link.report("trace")):
        keys = {key for fact in structure("", message) for key in re.findall(r"\.(\w+)", fact)}
        assert [key for key in keys if not re.search(rf"[`{{ ]{key}[`,}}]", TEXT)] == []
    assert set(link.hello["features"]) <= names(TEXT)


@pytest.mark.parametrize(
    ("change", "refusal"),
    [
        ({"newer_option": None}, None),
        ({"newer_option": False}, "unsupported"),
        ({"sequence_count": 0}, "unsupported"),
        ({"has_scale": True}, "unsupported"),
        ({"softcap": 0.0, "dropout": 0, "scale": 2, "deadline_us": 0}, None),
        ({"align": "bottom-right", "q_start": 0}, None),
        ({"align": "top-left", "q_start": 0}, "invalid"),
        ({"causal": 1}, "invalid"),
        ({"q_start": 1.0}, "invalid"),
        ({"layout": b"bshd"}, "invalid"),
        ({"sequences": []}, "invalid"),
    ],
)
def test_options(link, change, refusal):
    error, _ = link.ask("forward", **link.op() | change)
    assert (error and error["name"]) == refusal


def test_nil_in_a_tensor_is_absent(link):
    link.call(
        "forward", **link.op() | {"q": link.tensor() | {"offset": None, "strides": None, "newer": None}}
    )


def test_sequences_choose_the_queue_and_are_chained_by_their_count(link):
    shape = {"dtype": "fp32", "layers": 1, "kv_heads": 1, "head_dim": 8}
    sequence = link.call("sequence_new", **shape, queue=link.call("queue_new")["handle"])["handle"]
    append = {"sequences": [sequence], "k_new": link.tensor(), "v_new": link.tensor()}
    link.call("append", **append, chained=[False])
    assert link.call("sequence_length", sequence=sequence, chained=False) == {"length": 1}
    assert link.ask("append", **append, chained=False)[0]["name"] == "invalid"
    assert link.ask("sequence_length", sequence=sequence, chained=[False])[0]["name"] == "invalid"
