"""Fails if the tree has lost or changed anything that a release promised. It may add whatever it likes.

usage: check.py c|wire|flags|python [--record VERSION]

Each file VERSION/PART.txt lists facts that were true of that release, one on a line. --record writes one,
from the tree as it is. meson.build says, in the environment, where the programs and libraries are.
"""

import argparse
import importlib
import sys
from pathlib import Path

HERE = Path(__file__).parent


def holds(promise, facts):
    subject, is_bound, least = promise.partition(" is at least ")
    if not is_bound:
        return promise in facts
    return any(int(fact.split()[-1]) >= int(least) for fact in facts if fact.startswith(subject + is_bound))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("part", choices=["c", "wire", "flags", "python"])
    parser.add_argument("--record", metavar="VERSION")
    options = parser.parse_args()
    facts = dict.fromkeys(importlib.import_module(f"{options.part}_facts").facts())
    if options.record:
        (HERE / options.record).mkdir(exist_ok=True)
        (HERE / options.record / f"{options.part}.txt").write_text("".join(f"{fact}\n" for fact in facts))

    records = sorted(HERE.glob(f"*/{options.part}.txt"))
    assert records, "there is no record"
    lost = [
        (record, fact)
        for record in records
        for fact in record.read_text().splitlines()
        if not holds(fact, facts)
    ]
    for record, fact in lost:
        print(f"{record.parent.name} promised: {fact}")
    return bool(lost)


if __name__ == "__main__":
    sys.exit(main())
