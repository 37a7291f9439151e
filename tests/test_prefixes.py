"""A prompt is read only from where it is new, and that changes nothing."""

import numpy as np
import pytest
from devices import CUDA, load_on

SAMPLED = {"max_tokens": 12, "temperature": 0.8, "seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module", params=["cpu", CUDA])
def engines(request):
    with load_on(request.param, "pocket") as engine, load_on(request.param, "pocket", prefix_cache=0) as forgetful:
        yield engine, forgetful


@pytest.fixture
def ask(engines):
    """Generate with the cache and without, and check that the tokens are the same."""
    engines[0].reset()

    def ask(prompt, **options):
        reply, fresh = (engine.generate(prompt, **SAMPLED | options) for engine in engines)
        assert reply.tokens == fresh.tokens and fresh.stats.prefilled == len(prompt)
        return reply

    return ask


def message(engines, text):
    """Short enough that a GPU reads it with a window's arithmetic, however it is cut."""
    tokenizer = engines[0].tokenizer
    return [*tokenizer.encode(text), min(tokenizer.stop_ids)]


def test_a_second_turn_reads_only_its_new_tokens(engines, ask):
    first, second = message(engines, "import os\nimport sys\n") + [50], message(engines, "def main():") + [50]
    answer = ask(first).tokens
    assert ask(first + answer + second).stats.prefilled == len(second) + 1  # the answer's last token was never read


def test_a_template_that_drops_old_thinking(engines, ask):
    question, rewritten = message(engines, "class Stack:"), message(engines, "pass") + [50, 51]
    ask(question + [50, 51, 52])
    assert ask(question + rewritten).stats.prefilled == len(rewritten)


def test_an_edited_last_message(engines, ask):
    earlier, edited = message(engines, "x = 1") + message(engines, "y = 2"), message(engines, "z = x - y") + [50]
    ask(earlier + message(engines, "z = x + y") + [50])
    assert ask(earlier + edited).stats.prefilled == len(edited)


def test_side_requests_between_turns(engines, ask):
    first = message(engines, "def read(path):") + [50]
    answer = ask(first).tokens
    for side in ("import re", "while True:"):
        ask(message(engines, side))
    engines[0].logits([1, 2, 3])
    assert ask(first + answer + [60, 61]).stats.prefilled == 3


def test_an_agents_system_prompt_outlasts_its_turns(engines):
    """On the CPU, since a GPU's rounding follows the cut of a long prompt."""
    system, rng = [*range(5, 305)] * 4 + message(engines, "import os"), np.random.default_rng(0)
    first, second = (message(engines, text) + message(engines, "pass") + [50] for text in ("class A:", "def f():"))
    with load_on("cpu", "pocket", prefix_cache=0) as forgetful:
        expected = forgetful.generate(system + second, **SAMPLED).tokens
    with load_on("cpu", "pocket") as engine:
        text = system + first
        for _ in range(70):  # more checkpoints than are ever kept
            text += engine.generate(text, 2).tokens + rng.integers(5, 300, 2).tolist() + message(engines, "")
        reply = engine.generate(system + second, **SAMPLED)
    assert (reply.tokens, reply.stats.prefilled) == (expected, len(second))


def test_random_conversations_in_a_vault_that_overflows(engines):
    rng, texts, reused = np.random.default_rng(0), [[5]], 0
    with load_on("cuda" if engines[0].device.is_gpu else "cpu", "pocket", prefix_cache="8MiB") as engine:
        for _ in range(60):
            base = texts[-1 - min(rng.geometric(0.5) - 1, len(texts) - 1)]
            prompt = base[: len(base) - rng.choice([0, 0, 3])][:40] + rng.integers(5, 300, rng.integers(1, 9)).tolist()
            reply, fresh = (each.generate(prompt, **SAMPLED | {"max_tokens": 5}) for each in (engine, engines[1]))
            assert reply.tokens == fresh.tokens
            texts.append(prompt + reply.tokens)
            reused += reply.stats.prefilled < len(prompt)
    assert reused > 10
