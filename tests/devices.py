"""The devices that tests run on: the CPU in each instruction set, a real card, and an emulated one."""

import ctypes
import mmap
import platform
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import strata_nb as strata
from strata_nb.experts.jobs import Rates
from strata_nb.ops.compile import KERNEL_ARGS, KERNELS, cached_build, codebooks, defines, ffi
from strata_nb.ops.device import Device
from strata_nb.ops.gpu import Gpu
from strata_nb.ops.host import Elastic, round_up

_ONE_GRID = threading.Lock()  # the emulator's fibers are global
HERE = Path(__file__).parent
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
AVX2 = pytest.param(
    "avx2",
    marks=pytest.mark.skipif(
        torch.backends.cpu.get_cpu_capability() != "AVX512", reason="without AVX-512, it is the variant 'cpu'"
    ),
)


@cache
def _emulated_library(file, constants, architecture):
    kernels = [kernel for kernel in KERNEL_ARGS if f"KERNEL({kernel}," in (KERNELS / file).read_text()]
    entries = "".join(f"#define emulate run_{k}\nEMULATE({k}, {KERNEL_ARGS[k]})\n#undef emulate\n" for k in kernels)
    source = f'#include "cuda.h"\n#include "{KERNELS / file}"\n{entries}'
    flags = "-O1 -std=c++17 -shared -fPIC -w -ffp-contract=off -fno-strict-aliasing -U_FORTIFY_SOURCE".split()
    flags += ["-mf16c", "-mfma"] * (platform.machine() == "x86_64")  # or halves and fma would be calls
    flags += [f"-D__CUDA_ARCH__={architecture}0", "-fno-gnu-unique", *defines(dict(constants))]

    def build(out):
        with tempfile.TemporaryDirectory() as generated:
            Path(generated, "codebooks.h").write_text(codebooks())
            command = ["c++", *flags, "-I", generated, "-I", HERE / "emulated", "-x", "c++", "-", "-o", out]
            subprocess.run(command, input=source.encode(), check=True)

    recipe = flags, source, [path.read_text() for path in sorted((HERE / "emulated").glob("*.h"))]
    return ctypes.CDLL(str(cached_build(file, recipe, ".so", build)))


class GuardedElastic(Elastic):
    """As on a card, bytes past its size cannot be touched, and new ones hold anything."""

    def __init__(self, room):
        super().__init__(room)
        self._protect(0, room, 0)

    def _protect(self, start, end, access):
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(self.bytes.data_ptr() + start), ctypes.c_size_t(end - start), access)

    def resize(self, size):
        old, new = (round_up(each, mmap.PAGESIZE) for each in (self.size, size))
        self._protect(min(old, new), max(old, new), 3 * (new > old))
        intact = super().resize(size)
        self.bytes[intact:size] = 255
        return intact


class EmulatedGpu(Gpu):
    """Runs the kernels' GPU build, warps and all, on the CPU. It talks to a real pool through the mailbox."""

    name, resident_blocks, free, context_bytes, architecture = "emulated GPU", 3, 4 << 30, 300 << 20, 90
    __init__, close, is_idle, pin, unpin = Device.__init__, Device.close, Device.is_idle, Device.pin, Device.unpin
    reserve, allocate, allocate_mapped = Device.reserve, Device.allocate, Device.allocate_mapped
    current = working = Device.working
    mark, wait_for, take_own_stream, identity = Device.mark, Device.wait_for, Device.take_own_stream, "emulated"

    def link_gbs(self):
        return 1

    def elastic(self, room):
        return GuardedElastic(room)

    def multiply(self, x, weights, out):
        out.copy_(x.float() @ weights.float().T)

    def compile(self, file, constants):
        return file, tuple(constants.items()), self.architecture  # built at its first use, since most are never run

    def _replay(self, program, codes):
        built = {id(launch): (next(codes), launch.struct()) for launch in program.kernels}

        def replay(span=None):
            for launch in program.steps_for(span) if program.is_long else program.launches:
                if callable(launch):
                    launch(span)
                    continue
                if launch.copies and span.absent is not None:
                    for copy in launch.copies(span.absent):
                        ctypes.memmove(*copy)
                    continue
                code, struct = built[id(launch)]
                kernel = getattr(_emulated_library(*code), f"run_{launch.kernel}")
                with _ONE_GRID:
                    kernel(ctypes.c_void_p(int(ffi.cast("size_t", struct))), min(launch.tasks, 5))

        return self._guarded(program, replay)


class EmulatedV100(EmulatedGpu):
    architecture = 70


def make_device(kind, **options):
    if card := {"cuda": Gpu, "emulated": EmulatedGpu, "emulated V100": EmulatedV100}.get(kind):
        return card(**options)
    return Device(instructions="native" if kind == "cpu" else kind, **options)


def load_on(kind, source, **settings):
    """A CPU gets one thread unless a test asks for more: threads that spin crawl beside the other tests."""
    settings = {"pool_workers": 1} | settings if kind == "cpu" else settings
    if kind in ("cpu", "cuda"):
        return strata.load(source, **{"device": kind} | settings)
    with (
        mock.patch("strata_nb.engine.site.open_device", lambda _: make_device(kind)),
        mock.patch("strata_nb.engine.site.measure_rates", lambda *_: Rates(link=1, pool=1)),
    ):
        return strata.load(source, **settings)


def threads_on(kind):
    return {"pool_workers": 2} if kind == "cpu" else {}


def oracle(text, right):
    """A drafter that knows the text, and gets the first `right()` guesses of each window right."""

    def drafter(tokens, count):
        guesses = np.resize(text[len(tokens) :] or [0], count)
        return np.where(np.arange(count) < right(), guesses, (guesses + 1) % 256)

    return drafter


def row_errors(found, expected):
    expected = torch.as_tensor(expected).cpu()
    return (found.cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)
