"""Granite with no GPU: our speed beside llama.cpp's, and what lookup drafts gain on a small edit.

    python benchmarks/cpu.py LLAMA_BENCH granite-Q8_0.gguf granite-Q4_K_M.gguf

A machine's speed drifts, so the two sides take turns, and each figure is the median of the rounds. Both read 512 random
ids from an empty context, and decode 64 tokens from one, with no drafts. The edit runs on the first file.
"""

import argparse
import json
import statistics
import subprocess
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np

import strata_nb as strata
from strata_nb.lab.results import write_text
from strata_nb.lab.rig import describe, environment
from strata_nb.ops.pool import default_workers

PROMPT, REPLY = 512, 64
REST_SECONDS = 5  # before either side's turn: the system tidies up after a process that has ended, and stalls the next

SOURCE = '''"""Keep track of the stock in a small shop."""

import json

LOW_STOCK = 5


class Item:
    def __init__(self, name, price, count):
        self.name = name
        self.price = price
        self.count = count

    def value(self):
        return self.price * self.count

    def is_low(self):
        return self.count < LOW_STOCK


class Shop:
    def __init__(self):
        self.items = {}
        self.sales = []

    def add(self, name, price, count):
        if name in self.items:
            self.items[name].count += count
        else:
            self.items[name] = Item(name, price, count)

    def remove(self, name):
        del self.items[name]

    def sell(self, name, count):
        item = self.items[name]
        if item.count < count:
            raise ValueError("not enough stock")
        item.count -= count
        self.sales.append(item.price * count)

    def discount(self, share):
        for item in self.items.values():
            item.price *= 1 - share

    def income(self):
        return sum(self.sales)

    def worth(self):
        total = 0
        for item in self.items.values():
            total += item.value()
        return total

    def to_order(self):
        names = []
        for item in self.items.values():
            if item.is_low():
                names.append(item.name)
        return sorted(names)


def save(shop, path):
    rows = []
    for item in shop.items.values():
        rows.append(vars(item))
    with open(path, "w") as file:
        json.dump(rows, file)


def load(path):
    shop = Shop()
    with open(path) as file:
        for row in json.load(file):
            shop.add(**row)
    return shop


def report(shop):
    for item in shop.items.values():
        print(item.name, item.count)
    print("Worth:", shop.worth())
    print("Income:", shop.income())
    print("Order:", shop.to_order())


def main():
    shop = Shop()
    shop.add("tea", 4.5, 20)
    shop.add("rice", 2.0, 8)
    shop.add("soap", 1.5, 3)
    shop.sell("tea", 2)
    shop.sell("rice", 6)
    shop.discount(0.1)
    report(shop)
    save(shop, "stock.json")


if __name__ == "__main__":
    main()
'''
EDITED = SOURCE.replace("LOW_STOCK = 5", "LOW_STOCK = 10")
REQUEST = (
    f"```python\n{SOURCE}```\n\nChange LOW_STOCK to 10. Write out the whole file again, with nothing else changed."
)
# Without a system message, Granite's template writes one with the date in it.
MESSAGES = [{"role": "system", "content": "You are a helpful assistant."}, {"role": "user", "content": REQUEST}]


def theirs(llama_bench, model, threads):
    options = ["-p", PROMPT, "-n", REPLY, "-t", threads, "-r", 1, "-ngl", 0, "-o", "json"]
    output = subprocess.run([llama_bench, "-m", model, *map(str, options)], capture_output=True, check=True).stdout
    prefill, decode = json.loads(output)
    return {"prefill_tps": prefill["avg_ts"], "decode_tps": decode["avg_ts"], "build": prefill["build_number"]}


def ours(engine, seed):
    ids = np.random.default_rng(seed).integers(engine.model.vocab, size=PROMPT)
    engine.reset()
    prefill = engine.generate(ids, 1, ignore_eos=True).stats
    engine.reset()
    decode = engine.generate(ids[:1], REPLY + 1, ignore_eos=True, temperature=1, seed=seed).stats
    return {"prefill_tps": prefill.prefill_tps, "decode_tps": decode.decode_tps}


def medians(runs, name):
    return {side: statistics.median(run[name] for run in rows) for side, rows in runs.items()}


def race(llama_bench, model, threads, rounds):
    runs = {"ours": [], "llama.cpp": []}
    with strata.load(model, device="cpu", pool_workers=threads, spec=1, context=2048) as engine:
        engine.generate(range(64), 8, ignore_eos=True)  # llama-bench warms up too
        for seed in range(rounds):
            time.sleep(REST_SECONDS)
            runs["ours"].append(ours(engine, seed))
            time.sleep(REST_SECONDS)
            runs["llama.cpp"].append(theirs(llama_bench, model, threads))
        result = describe(engine, slots=0) | {"runs": runs}
    for name in ("prefill_tps", "decode_tps"):
        speeds = medians(runs, name)
        result[name] = speeds | {"ratio": speeds["ours"] / speeds["llama.cpp"]}
        print(model.name, name, result[name], flush=True)
    return result


def edit(model, threads):
    """`gain` compares decoding alone, and `gain_with_prompt` the whole request."""
    replies, seconds = {}, {}
    with strata.load(model, device="cpu", pool_workers=threads) as engine:
        for name, spec in {"plain": 1, "default": "auto"}.items():
            engine.tune(spec=spec)
            engine.reset()
            replies[name] = engine.chat(MESSAGES, temperature=0)
            stats = replies[name].stats
            seconds[name] = stats.prefilled / stats.prefill_tps + stats.decoded / stats.decode_tps
    plain, default = replies.values()
    result = {
        "file": model.name,
        "lines": len(SOURCE.splitlines()),
        "same_text": plain.text == default.text,
        "edited_rightly": EDITED in default.text,
        "gain": default.stats.decode_tps / plain.stats.decode_tps,
        "gain_with_prompt": seconds["plain"] / seconds["default"],
    }
    print(result, flush=True)
    return result | {name: asdict(reply.stats) for name, reply in replies.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_bench", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, default=default_workers(beside_gpu=False))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results/cpu.json")
    arguments = parser.parse_args()
    races = [race(arguments.llama_bench, model, arguments.threads, arguments.rounds) for model in arguments.models]
    edited = edit(arguments.models[0], arguments.threads)
    result = environment() | {"prompt": PROMPT, "reply": REPLY, "models": races, "edit": edited}
    write_text(arguments.out, json.dumps(result, indent=1) + "\n")
    print(f"Wrote {arguments.out}")
    if not (edited["same_text"] and edited["edited_rightly"]):
        raise SystemExit("The edit's figures do not count: the two replies differ, or are not the edited file.")
