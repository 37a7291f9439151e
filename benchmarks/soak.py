"""Random tuning, stops and prompt lengths, for minutes on end: the tokens must stay the same, and the memory flat.

python benchmarks/soak.py MODEL [--seconds 300] [--output FILE] [SETTING=VALUE ...]
"""

import argparse
import os
import random
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

import psutil
import torch

import strata_nb as strata
from strata_nb.lab.bench import walk
from strata_nb.lab.results import to_json, write_text
from strata_nb.lab.rig import environment

OPTIONS = {"max_tokens": 40, "temperature": 0.7, "seed": 1, "ignore_eos": True}


def random_change(engine, draw, workers):
    choices = {
        "expert_cache": [0, 1, "auto", "auto", draw.randrange(engine.plan.slots + 1)],
        "pcie_frac": ["auto", "strata-measured", 0, 1, draw.random()],
        "spec": ["auto", draw.randint(1, 8)],
        "drafter": ["auto", "lookup"],
        "policy": ["heat", "lru", "lfu"],
        "pipeline_windows": ["auto", 1, 2],
        "pool_workers": [draw.randint(1, workers)],
    }
    name = draw.choice(list(choices))
    return {name: draw.choice(choices[name])}


def held(engine):
    """What this process has on the cards, as the driver counts it, and in RAM."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    lines = subprocess.check_output(query, text=True).splitlines() if engine.device.is_gpu else []
    card = sum(int(size) << 20 for pid, size in (line.split(",") for line in lines) if int(pid) == os.getpid())
    memory = psutil.Process().memory_info()
    return {"card_bytes": card, "torch_bytes": torch.cuda.memory_reserved(), "ram_bytes": memory.rss - memory.shared}


def soak(engine, seconds, seed=0):
    draw, start, counts, samples = random.Random(seed), vars(engine.settings), Counter(), []
    longest, vocab = min(engine.plan.context - 64, 3000), engine.model.vocab
    prompts = [walk(2 * draw.randrange(vocab // 2), round(longest ** (index / 15)), vocab) for index in range(16)]
    expected, workers = [engine.generate(prompt, **OPTIONS).tokens for prompt in prompts], engine.device.pool.size
    logits, began = engine.logits(prompts[8]), time.monotonic()
    signal.signal(signal.SIGALRM, signal.default_int_handler)

    def tune_now_and_then(report):
        if draw.random() < 0.05:
            engine.tune(**random_change(engine, draw, workers))
            counts["tunes"] += 1

    for checkpoint in range(1, 6):
        engine.observers.append(tune_now_and_then)
        while time.monotonic() < began + seconds * checkpoint / 5:
            chosen = draw.sample(range(len(prompts)), draw.randint(1, engine.settings.batch))
            try:
                signal.setitimer(signal.ITIMER_REAL, (draw.random() < 0.3) * 10 ** draw.uniform(-4, 0))
                replies = engine.generate([prompts[index] for index in chosen], **OPTIONS)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                counts["stops"] += 1
                continue
            counts["replies"] += len(replies)
            counts["wrong"] += sum(
                reply.tokens != expected[index] for index, reply in zip(chosen, replies, strict=True)
            )
        engine.observers.clear()
        engine.tune(**{name: start[name] for name in ("expert_cache", "pcie_frac", "pool_workers")})
        engine.reset()
        counts["wrong logits"] += not torch.equal(engine.logits(prompts[8]), logits)
        samples.append(held(engine) | {"threads": psutil.Process().num_threads()})
        print(f"{time.monotonic() - began:.0f} s: {dict(counts)} {samples[-1]}", flush=True)
    return {"seconds": time.monotonic() - began, **counts, "samples": samples}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results/soak.json")
    arguments = parser.parse_intermixed_args()
    settings = dict(each.split("=") for each in arguments.settings)
    with strata.load(arguments.source, **settings) as engine:
        setup = {"model": os.path.basename(arguments.source), "device": engine.device.name, "settings": settings}
        result = {"format": "strata_nb.soak", "version": 1} | setup | soak(engine, arguments.seconds)
    print(to_json(result))
    write_text(arguments.output, to_json(result | {"environment": environment()}))
