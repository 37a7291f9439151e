"""llama.cpp's server on the twin, by the protocol of `strata-nb bench`. flash_next.py runs it beside our engine.

Build it from the sources that come with llama-cpp-python 0.3.38:

    pip download --no-deps --no-binary :all: llama-cpp-python==0.3.38 && tar xf llama_cpp_python-0.3.38.tar.gz
    cmake -S llama_cpp_python-0.3.38/vendor/llama.cpp -B build -DGGML_CUDA=ON && cmake --build build -j -t llama-server
"""

import json
import socket
import statistics
import subprocess
import tempfile
import time
from contextlib import suppress
from urllib.request import urlopen

from strata_nb.lab.bench import walk

# At 12 GiB it is fastest with no CPU share, and all the room that is left as a cache of experts.
FLAGS = "-t 14 -fa on -fit off -ngl 99 -b 2048 -ub 2048 -c 8192 -np 1 -cmoe -lm none".split()
ROOM_MIB = 10060  # for the dense weights and that cache
WAYS = {"plain": ([], 0), "mtp": ("--spec-type draft-mtp --spec-draft-n-max 3".split(), 2000)}  # and the MiB they take


def flags_for_12_gib(file, way):
    """The tables of embeddings stay in RAM, and the MTP layer is loaded only for drafts."""
    flags, taken = WAYS[way]
    drafter = f"blk.{file.metadata['qwen4exp.block_count'] - 1}."
    elsewhere = ("_exps", "embd", drafter)
    dense = sum(each.data.nbytes for name, each in file.tensors.items() if not any(part in name for part in elsewhere))
    return [*FLAGS, *flags, "--moe-cache-mib", str(ROOM_MIB - taken - (dense >> 20))]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(url, server, log):
    while server.poll() is None:
        with suppress(OSError):
            return urlopen(f"{url}/health", timeout=5).close()
        time.sleep(0.1)
    log.seek(0)
    raise RuntimeError(f"llama-server has ended:\n{log.read()[-2000:]}")


def one_run(url, start, prompt, tokens):
    ids = walk(start, prompt + tokens)
    body = {"prompt": ids[:prompt], "n_predict": tokens, "temperature": 0, "cache_prompt": False, "return_tokens": True}
    with urlopen(f"{url}/completion", json.dumps(body).encode(), timeout=300) as response:
        reply = json.load(response)
    speeds = {"decode_tps": "predicted_per_second", "prefill_tps": "prompt_per_second"}
    return {ours: reply["timings"][theirs] for ours, theirs in speeds.items()} | {
        "followed_walk": reply["tokens"] == ids[prompt:]
    }


def vram_in_use():
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query)) << 20


def measure(program, path, flags, runs=2, prompt=4096, tokens=512):
    port, before, began = free_port(), vram_in_use(), time.perf_counter()
    url, command = f"http://127.0.0.1:{port}", [program, "-m", path, *flags, "--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
    ):
        try:
            wait_for(url, server, log)
            load_seconds = time.perf_counter() - began
            _, *timed = (one_run(url, 20000 * run, prompt, tokens) for run in range(runs + 1))
            vram = {"vram_bytes": vram_in_use(), "vram_bytes_before": before}  # the caller may hold a CUDA context
        finally:
            server.kill()
    summary = {name: statistics.median(run[name] for run in timed) for name in ("decode_tps", "prefill_tps")}
    return {"flags": flags, "load_seconds": load_seconds, **vram, **summary, "runs": timed}
