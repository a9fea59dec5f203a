"""Four processes go on with one story. Its keys and values are computed once, and the daemon holds them once.

usage: python examples/generate.py [--model NAME] [--tokens N]
"""

from __future__ import annotations

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import attnd.transformers
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT = (
    "The lighthouse stood on a rock two miles out from the village, and in winter the boat came only once a "
    "month. Its keeper had lived there for thirty years. He wound the clock at dawn, trimmed the lamp at "
    "dusk, and wrote down in a green book every ship that passed and every storm that broke on the rock. "
    "The book was his fourth. The other three lay in a chest under the stairs, wrapped in oilcloth, and "
    "nobody but he had ever opened them. When the wind was in the west he could hear the church bell, and "
    "he set the clock by it, though he knew that the bell was usually late."
)
OPENINGS = [" One night he saw", " The people of the village", " On the last page of the book", " In spring,"]


def write(name: str, opening: str, count: int) -> str:
    torch.set_num_threads(1)
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    model: Any = AutoModelForCausalLM.from_pretrained(name)
    attnd.transformers.share(model.to("cuda" if torch.cuda.is_available() else "cpu"))

    # This only watches, to show what sharing saves.
    computed: list[int] = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: computed.append(ids[0].shape[1]))

    inputs = tokenizer(PROMPT + opening, return_tensors="pt").to(model.device)
    length = inputs.input_ids.shape[1]
    tokens = model.generate(**inputs, max_new_tokens=count, do_sample=False)
    return f"computed {computed[0]} of {length} tokens: {opening + tokenizer.decode(tokens[0, length:])!r}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--tokens", type=int, default=24)
    arguments = parser.parse_args()

    # Workers are forked from a server, so that they share its imports.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["attnd.transformers"])
    # The first has ended before the others start.
    for openings in (OPENINGS[:1], OPENINGS[1:]):
        with ProcessPoolExecutor(len(openings), context) as workers:
            for text in [workers.submit(write, arguments.model, x, arguments.tokens) for x in openings]:
                print(text.result())


if __name__ == "__main__":
    main()
