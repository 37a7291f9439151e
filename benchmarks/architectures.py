"""The other architectures at their published shapes, with random weights and all in VRAM. flash_next.py runs it.

Matrices are Q4_K and routers F32. There are no drafts.
"""

import timeit
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

import strata_nb as strata
from strata_nb.engine.settings import Settings
from strata_nb.lab.bench import walk
from strata_nb.model.config import Config, RandomWeights
from strata_nb.model.transformer import Transformer
from strata_nb.ops.compile import KERNEL_ARGS
from strata_nb.ops.device import standalone
from strata_nb.ops.gpu import Gpu
from strata_nb.ops.products import random_matrix
from strata_nb.weights.gguf import Tensor

KEYS = "block_count embedding_length attention.head_count attention.head_count_kv attention.key_length expert_count"
KEYS = [*KEYS.split(), "expert_used_count", "expert_feed_forward_length", "vocab_size"]
HYBRID = {
    "full_attention_interval": 4, "expert_shared_feed_forward_length": 512, "rope.dimension_count": 64,
    "ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16, "ssm.time_step_rank": 32,
}  # fmt: skip
MODELS = {
    "Granite 3.1 1B-A400M": ("granitemoe", (24, 1024, 16, 8, 64, 32, 8, 512, 49155), {}),
    "Qwen3-30B-A3B": ("qwen3moe", (48, 2048, 32, 4, 128, 128, 8, 768, 151936), {}),
    "Qwen3.6-35B-A3B": ("qwen35moe", (40, 2048, 16, 2, 256, 256, 8, 512, 248320), HYBRID),
}
CHAIN = Path(__file__).with_name("chain.cu").resolve()
SIZES = {"small": (24, 64), "large": (8192, 256)}  # tokens of the prompt, and of the reply


@dataclass(frozen=True)
class RepeatingWeights(RandomWeights):
    """Matrices of one shape share their bytes, as do a layer's experts."""

    keys: dict = field(default_factory=dict)
    made: dict = field(default_factory=dict)

    def has(self, name):
        return "shexp" not in name or "expert_shared_feed_forward_length" in self.keys

    def get(self, name, *shape):
        if len(shape) == 1 or "conv1d" in name:
            return super().get(name, *shape)
        shape = tuple(self.keys["vocab_size"] if each < 0 else each for each in shape)
        if (key := ("F32" if "inp" in name else "Q4_K", *shape[-2:])) not in self.made:
            sample = random_matrix(key[0], min(shape[-2], 1024), shape[-1])
            self.made[key] = sample.format, np.resize(sample.data, (shape[-2], sample.data.shape[-1]))
        (format, data), name = self.made[key], self.full_name(name)
        data = np.broadcast_to(data, (*shape[:-2], *data.shape)) if len(shape) > 2 else data
        return self.tensors.setdefault(name, Tensor(name, format, shape, data))


def random_model(name, **changes):
    architecture, sizes, more = MODELS[name]
    keys = dict(zip(KEYS, sizes, strict=True)) | {"context_length": 32768, "attention.layer_norm_rms_epsilon": 1e-6}
    keys |= more | changes
    metadata = {"general.architecture": architecture} | {f"{architecture}.{key}": each for key, each in keys.items()}
    Transformer(Config(metadata), weights := RepeatingWeights({}, keys=keys))
    return SimpleNamespace(path=Path(name), metadata=metadata, tensors=weights.tensors, release=lambda: None)


def bytes_a_token(file, config):
    share = config.experts_used / config.experts
    read = (each for name, each in file.tensors.items() if "embd" not in name)
    return int(sum(each.data.nbytes * (share if "_exps" in each.name else 1) for each in read))


def seconds_a_step(steps=1000, replays=20):
    """What a kernel costs that waits for the one before it, and does next to nothing."""
    with closing(Gpu()) as card, mock.patch.dict(KERNEL_ARGS, pass_on="DecideArgs"):
        program, blocks = standalone(card, 1), card.resident_blocks // 2
        words = card.buffer("words", 2, blocks, dtype=torch.int32)
        for step in range(steps):
            program.launch(f"{CHAIN}:pass_on", blocks, {}, {"flag": words, "condition": step % 2})
        replay = card.build(program)
        seconds = min(timeit.repeat(lambda: (replay(), torch.cuda.synchronize()), number=1, repeat=replays))
        assert (words[1] == steps * replays).all()
    return seconds / steps


def architecture_speeds(sizes=SIZES, **changes):
    found = {}
    for name in MODELS:
        file, settings = random_model(name, **changes), {"spec": 1, "mtp": "off", "context": 8704}
        with strata.Engine(file, Settings().changed(settings)) as engine:
            kernels = len(engine.stages[0].recording.programs["trunk", 1].kernels)
            found[name] = {"bytes_a_token": bytes_a_token(file, engine.model.config), "kernels": kernels}
            for size, (prompt, tokens) in sizes.items():
                prompts = [walk(start, prompt, engine.model.vocab) for start in (0, 1001)]
                _, stats = (engine.generate(each, tokens, temperature=0).stats for each in prompts)
                found[name][size] = {"decode_tps": stats.decode_tps, "prefill_tps": stats.prefill_tps}
    return {"sizes": sizes, "models": found, "seconds_a_step": seconds_a_step()}
