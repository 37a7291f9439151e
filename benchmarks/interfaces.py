"""Each way to call an engine, timed by its caller on a small request and on a large one.

    python benchmarks/interfaces.py MODEL.gguf [OUTPUT.json]

Every request has a prompt of its own, so none is helped by the prefix cache. A figure is the faster of two tries.
"""

import sys
import time
from collections import deque
from itertools import count

import torch
from server import completion, serving

import strata_nb as strata
from strata_nb.lab.bench import walk
from strata_nb.lab.results import to_json, write_text
from strata_nb.lab.rig import environment

SIZES = {"small": (24, 16), "large": (4096, 512)}  # tokens of the prompt, and of the reply
GREEDY = {"temperature": 0, "ignore_eos": True}


def streamed(engine, ids, tokens):
    stream = engine.stream(ids, tokens, **GREEDY)
    deque(stream, maxlen=0)
    return stream.reply


def message(engine, ids):
    """A user's message that makes a prompt about as long as `ids`."""
    text = engine.tokenizer.decode(ids)
    return [{"role": "user", "content": engine.tokenizer.decode(engine.tokenizer.encode(text)[: len(ids)])}]


def timed(call):
    began, reply = time.perf_counter(), call()
    found = {"seconds": time.perf_counter() - began}
    if stats := getattr(reply, "stats", None):
        inside = stats.prefilled / stats.prefill_tps + (stats.decoded - 1) / stats.decode_tps
        found |= {"prompt": stats.prefilled, "tokens": stats.decoded, "outside_seconds": found["seconds"] - inside}
        found["window_seconds"] = stats.tokens_per_window / stats.decode_tps
    return found


def interfaces(engine, sizes=SIZES):
    starts, found = count(1000, 3002), {}
    with serving(engine) as (_, send):

        def served(ids, tokens):
            (answer,) = send([completion(ids, tokens, stream=True)])
            assert not answer["error"], answer["error"]

        def calls(ids, tokens):
            messages, nucleus = message(engine, ids), GREEDY | {"temperature": 1, "top_p": 0.95, "top_k": 0, "seed": 0}
            return {
                "generate": lambda: engine.generate(ids, tokens, **GREEDY),
                "stream": lambda: streamed(engine, ids, tokens),
                "chat": lambda: engine.chat(messages, tokens, **GREEDY),
                "sampling": lambda: engine.generate(ids, tokens, **nucleus),
                "server": lambda: served(ids, tokens),
                "logits": lambda: engine.logits(ids[:2048]),
                "the logits' memory alone": lambda: torch.zeros(len(ids[:2048]), engine.model.vocab),
            }

        for size, (prompt, tokens) in sizes.items():
            for name in calls([0], 1):
                tries = [timed(calls(walk(next(starts), prompt, engine.model.vocab), tokens)[name]) for _ in range(2)]
                found.setdefault(name, {})[size] = min(tries, key=lambda each: each["seconds"])
    return {"device": engine.device.name, "sizes": sizes, "interfaces": found}


if __name__ == "__main__":
    with strata.load(sys.argv[1], context=8192) as engine:
        text = to_json({"version": 1} | interfaces(engine) | environment())
    write_text(sys.argv[2], text) if sys.argv[2:] else print(text)
