"""Small models with a tokenizer of bytes and a chat template."""

from itertools import pairwise

import numpy as np

from strata_nb.model.draft import write_small_model
from strata_nb.weights.formats import FORMATS, quantize
from strata_nb.weights.gguf import ModelFile, Tensor, write_gguf
from strata_nb.weights.tokenizer import _BYTES, CONTROL, NORMAL

START, END = 254, 255  # bytes that UTF-8 never uses
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}<|im_start|>assistant:"
TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.tokens": [*sorted(_BYTES, key=_BYTES.get)[:START], "<|im_start|>", "<|im_end|>"],
    "tokenizer.ggml.token_type": [NORMAL] * START + [CONTROL] * 2,
    "tokenizer.ggml.merges": [],
    "tokenizer.chat_template": CHATML,
}


def rewritten(source, target, metadata, tensors=None):
    with ModelFile(source) as file:
        write_gguf(target, file.metadata | metadata, file.tensors | (tensors or {}))
    return target


def write_random(path):
    return rewritten(write_small_model(path, mtp=True), path, TOKENIZER)


def write_scripted(source, path, script):
    """A model that follows each id of `script` with the next. Its embeddings are so large that they decide alone."""
    assert len(set(script[:-1])) == len(script) - 1
    embeddings, head = np.random.default_rng(0).standard_normal((256, 256)), np.zeros((256, 256))
    for token, following in pairwise(script):
        head[following] += embeddings[token]
    format, values = FORMATS["IQ4_NL"], {"token_embd.weight": 100 * embeddings, "output.weight": head}
    tensors = {name: Tensor(name, format, each.shape, quantize(each, format)) for name, each in values.items()}
    return rewritten(source, path, {}, tensors)
