"""Granite against transformers in float32: the KL of Q8_0 and of the KV formats, and the needle test.

    python benchmarks/granite.py [--gguf granite-Q8_0.gguf] [--device cpu]

The GGUF is one that llama.cpp wrote: convert_hf_to_gguf.py --outtype q8_0. Every model is fed the same ids.
The texts are the start of Python's language reference and of two of its modules. Exits with 1 if a target is missed.
"""

import argparse
import heapq
import inspect
import json
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import strata_nb as strata
from strata_nb.lab.needle import Trial, haystack, needle, needle_prompt
from strata_nb.lab.results import write_text
from strata_nb.lab.rig import describe, environment
from strata_nb.weights.hub import DEFAULT_MODEL

TEXTS = {"reference": topics["execmodel"], "heapq": heapq.__about__, "textwrap": inspect.getsource(textwrap)}
MOST_KL, TOKENS, KV_TOKENS, NEEDLE_TOKENS, REPLY_TOKENS = 0.02, 512, 2048, 4096, 24


def divergence(expected, found):
    """KL(expected || found) in nats, over the rows of two tensors of logits."""
    kl = torch.nn.functional.kl_div(found.log_softmax(1), expected.log_softmax(1), reduction="none", log_target=True)
    rows, same = kl.sum(1), (expected.argmax(1) == found.argmax(1)).float().mean()
    return {"mean_kl": rows.mean().item(), "p99_kl": rows.quantile(0.99).item(), "same_top_token": same.item()}


def against_oracle(engine, texts, expected):
    """The prompt's path and the decode path, each over all the texts."""
    paths = {"prefill": None, "decode": 8}
    return {
        name: divergence(expected, torch.cat([engine.logits(ids, window) for ids in texts]))
        for name, window in paths.items()
    }


def oracle_finds(oracle, tokenizer, trial):
    ids = torch.tensor([needle_prompt(tokenizer, haystack(), trial.length, trial.depth, trial.code)])
    tokens = oracle.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=REPLY_TOKENS, do_sample=False)
    reply = strata.Reply(tokenizer.decode(tokens[0, ids.shape[1] :].tolist()))
    return Trial(trial.length, trial.depth, trial.code, reply).found


@torch.inference_mode()
def oracle_logits(oracle, texts):
    return torch.cat([oracle(torch.tensor([ids])).logits[0] for ids in texts])


def measure(gguf, **settings):
    oracle = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    settings["context"] = NEEDLE_TOKENS + REPLY_TOKENS
    with strata.load(**settings) as engine:
        tokenizer, result = engine.tokenizer, describe(engine, engine.plan.slots * engine.device.is_gpu)
        result |= environment() | {"transformers": transformers.__version__}
        texts = [tokenizer.encode(text)[:TOKENS] for text in TEXTS.values()]
        long_text = tokenizer.encode(TEXTS["reference"] + TEXTS["heapq"])[:KV_TOKENS]
        expected = oracle_logits(oracle, texts)
        result["tokens"] = {"q8_0": len(expected), "kv": len(long_text)}
        result["q8_0"] = {"hub": against_oracle(engine, texts, expected)}
        in_f16, grid = engine.logits(long_text), needle(engine, NEEDLE_TOKENS, max_tokens=REPLY_TOKENS)
    if gguf:
        with strata.load(gguf, **settings) as engine:
            result["q8_0"]["llama.cpp's file"] = against_oracle(engine, texts, expected)
    result["kv"] = {}
    for kv in ("int8", "k8v4"):
        with strata.load(kv=kv, **settings) as engine:
            result["kv"][kv] = divergence(in_f16, engine.logits(long_text))
    print(result["q8_0"], result["kv"], grid, sep="\n", flush=True)
    result["needle"] = [
        {"length": each.length, "depth": each.depth, "ours": each.found}
        | {"transformers": oracle_finds(oracle, tokenizer, each)}
        for each in grid.trials
    ]
    close = all(path["mean_kl"] < MOST_KL for source in result["q8_0"].values() for path in source.values())
    return result | {"targets_met": close and all(row["ours"] >= row["transformers"] for row in result["needle"])}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gguf", type=Path, help="Granite at Q8_0, from llama.cpp's converter")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--pool-workers", default="auto")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results/granite.json")
    arguments = parser.parse_args()
    result = measure(arguments.gguf, device=arguments.device, pool_workers=arguments.pool_workers)
    write_text(arguments.out, json.dumps(result, indent=1) + "\n")
    print(result["needle"], f"Wrote {arguments.out}", sep="\n")
    raise SystemExit(not result["targets_met"])
