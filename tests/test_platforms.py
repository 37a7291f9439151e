"""Other systems, compilers, cards and hosts: as far as each can be tried on this one."""

import ctypes
import mmap
import os
import shutil
import struct
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

import strata_nb as strata
from strata_nb.ops import cards, compile, host, pool
from strata_nb.ops.compile import KERNELS, ZIG, c_flags, ffi, find_compiler, run_compiler

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

# ---- Compilers


@pytest.fixture(scope="module")
def builds():
    """Every C build that the pocket model needs: a file, and its constants."""
    found, library = set(), compile._library

    def observe(file, pairs, instructions):
        found.add((file, pairs))
        return library(file, pairs, instructions)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compile, "_library", observe)
        with strata.load("pocket", device="cpu", expert_cache=8, context=256) as engine:
            engine.generate("import os", max_tokens=4)
    assert {"matmul.cu", "route.cu", *(path.name for path in KERNELS.glob("*.c"))} <= dict(found).keys()
    return [(file, dict(pairs)) for file, pairs in found]


@pytest.mark.parametrize("target", ["x86_64-windows-gnu", "aarch64-linux-gnu"])
def test_kernels_cross_compile(builds, target, tmp_path):
    windows, out = "windows" in target, tmp_path / "kernel.o"
    command = [*ZIG, "-target", target, "-mcpu=x86_64_v3" if windows else "-mcpu=baseline"]
    for file, constants in builds:
        run_compiler(command, file, *c_flags(constants, windows), "-O0", "-g0", "-fno-sanitize=all", "-c", "-o", out)
        code = out.read_bytes()
        assert struct.unpack_from("<H", code, 0 if windows else 18) == (0x8664 if windows else 183,), file
        if windows:
            names = ["pool_open"] if file == "pool.c" else compile.KERNEL_ARGS
            assert any(f"-export:{name}".encode() in code for name in names), file


def test_the_compiler_is_the_named_one_then_the_systems_then_zig(monkeypatch, tmp_path):
    spaced = tmp_path / "my tools" / "gcc.exe"
    spaced.parent.mkdir()
    spaced.touch(0o755)
    for named, command in {"ccache gcc": ("ccache", "gcc"), str(spaced): (str(spaced),)}.items():
        monkeypatch.setenv("CC", named)
        assert find_compiler() == command
    monkeypatch.setenv("CC", "")
    monkeypatch.setattr(shutil, "which", lambda name: name)
    assert find_compiler() == (ZIG if sys.platform == "win32" else ("cc",))
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert find_compiler() == ZIG
    monkeypatch.setattr(compile, "find_spec", lambda name: None)
    with pytest.raises(strata.DeviceError, match="pip install ziglang"):
        find_compiler()


# ---- Files and memory


def test_a_kernel_reads_all_that_it_asks_for_or_up_to_the_end(tmp_path):
    source, library, path = tmp_path / "probe.c", tmp_path / "probe.dll", tmp_path / "模型 1.bin"
    source.write_text("""#include "kernel.h"
        EXPORT i64 probe(int file, void *to, i64 bytes, i64 offset) {
          will_read(file, offset, bytes), forget_read(file, offset, bytes);
          return read_at(file, to, bytes, offset);
        }""")
    run_compiler(find_compiler(), source, *c_flags({}), "-I", KERNELS, "-shared", "-o", library)
    probe, out = ctypes.CDLL(str(library)).probe, ctypes.create_string_buffer(1000)
    probe.argtypes, probe.restype = [ctypes.c_int, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64], ctypes.c_int64
    data, far = bytes(range(256)) * 3, 0 if sys.platform == "win32" else 5 << 30  # a hole is not free there
    with path.open("wb") as written:
        written.seek(far)
        written.write(data)
    file = host.open_for_kernels(path)
    assert probe(file, out, 500, far + 3) == 500 and out.raw[:500] == data[3:503]
    assert probe(file, out, 1000, far + 700) == 68 and probe(file, out, 10, far + 768) == 0
    host.close_for_kernels(file)
    assert probe(-1, out, 10, 0) == 0
    with pytest.raises(strata.FileError, match="absent.gguf"):
        host.open_for_kernels(tmp_path / "absent.gguf")


def test_elastic_memory_keeps_its_first_part_and_forgets_the_rest():
    memory, page = host.Elastic(1 << 24), mmap.PAGESIZE
    assert memory.resize(3 * page + 1) == 0
    memory.bytes[: 3 * page + 1] = 7
    assert memory.resize(page + 5) == memory.resize(4 * page) == page + 5
    assert (memory.bytes[: page + 5] == 7).all() and not memory.bytes[2 * page : 4 * page].any()


def test_host_memory_lives_as_long_as_a_view_of_it():
    process, size = psutil.Process(), 64 << 20
    view = host.host_memory(size).fill_(1)[-3:]
    held = process.memory_info().rss
    assert view.tolist() == [1, 1, 1] and len(host.host_memory(0)) == 0
    del view
    assert held - process.memory_info().rss > size // 2
    with pytest.raises(strata.BudgetError, match="refused"):
        host.host_memory(1 << 60)


# ---- Cards

CU126 = ("12.6", [f"sm_{each}" for each in (50, 60, 70, 75, 80, 86, 90)])
CU130 = ("13.0", [*(f"sm_{each}" for each in (75, 80, 86, 90, 100, 120)), "compute_120"])
CPU_ONLY = (None, [])
NVRTC126, NVRTC13 = (12, 12, [70, 75, 80, 86, 89, 90]), (13, 13, [75, 80, 86, 89, 90, 100, 120])
NO_NVRTC = (0, 0, ())


def fake_driver(architecture, version):
    from cuda.bindings.driver import CUdevice_attribute as Attribute

    attributes = {
        Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: architecture // 10,
        Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: architecture % 10,
    }
    return SimpleNamespace(
        cuInit=lambda flags: 0,
        cuDeviceGet=lambda card, index: 101 * (index != 0),
        cuDeviceGetName=lambda name, size, card: setattr(name, "value", b"The card"),
        cuDriverGetVersion=lambda out: setattr(out._obj, "value", version),
        cuDeviceGetAttribute=lambda out, attribute, card: setattr(out._obj, "value", attributes[attribute]),
    )


@pytest.fixture
def machine(monkeypatch):
    def pretend(architecture, driver, build, nvrtc=NO_NVRTC, hip=None, amd_driver=False):
        def load(name):
            if not architecture:
                raise OSError(f"{name} is not there")
            return library

        library = fake_driver(architecture, driver)
        works = bool(hip or (architecture and build[0] and int(build[0][:2]) <= driver // 1000))
        monkeypatch.setattr(cards, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": load}))
        monkeypatch.setattr(cards, "_ask_nvrtc", lambda: nvrtc)
        monkeypatch.setattr(cards, "_has_amd_driver", lambda: amd_driver)
        monkeypatch.setattr(torch.version, "cuda", build[0])
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: build[1] if works else [])
        monkeypatch.setattr(torch.cuda, "is_available", lambda: works)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: int(works))

    return pretend


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "setup",
    [(70, 13000, CU126, NVRTC126), (89, 12020, CU126, NVRTC126), (120, 13010, CU130, NVRTC13)],
    ids=["V100 on a new driver", "RTX 40 on RTX 30's code", "RTX 50"],
)
def test_a_sound_setup_passes_in_silence(machine, setup):
    machine(*setup)
    assert cards.count_cards() == 1
    cards.check_card(0)
    with pytest.raises(strata.DeviceError, match="no card number 1"):
        cards.check_card(1)


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ((61, 12060, CU126, NVRTC126), r"sm_61\) is too old"),
        ((70, 13000, CU130, NVRTC13), r"no code for The card \(sm_70\).*backend cu126.*\[cuda12\]"),
        ((120, 13000, CU126, NVRTC126), r"no code for.*Run these.*backend cu132.*\[cuda13\]"),
        ((120, 12080, CU126, NVRTC126), r"no code for.*driver to 580.*backend cu132"),
        ((120, 13000, ("12.6", ["sm_90", "compute_90"]), NVRTC126), r"cannot compile for.*\[cuda13\]"),
        ((86, 13000, CU126, NO_NVRTC), r"needs NVRTC.*\[cuda12\]"),
        ((86, 13000, CU130, NO_NVRTC), r"needs NVRTC.*\[cuda13\]"),
        ((70, 13000, CU126, NVRTC13), r"NVRTC, of CUDA 13, cannot compile for.*\[cuda12\]"),
        ((86, 12040, CU126, NVRTC13), r"NVRTC is for CUDA 13.*stops at CUDA 12.*uninstall.*\[cuda12\]"),
        ((86, 12040, CU126, (13, *NVRTC126[1:])), r"cuda-bindings is for CUDA 13.*\[cuda12\]"),
    ],
)
def test_a_mismatch_says_what_to_install(machine, setup, message):
    machine(*setup)
    with pytest.raises(strata.DeviceError, match=f"(?s){message}"):
        cards.check_card(0)


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ((86, 13000, CPU_ONLY), "CPU only.*backend cu132"),
        ((70, 13000, CPU_ONLY), "CPU only.*backend cu126"),
        ((86, 12040, CU130), "torch is for CUDA 13.*stops at CUDA 12.*backend cu126"),
        ((86, 11080, CU126), "driver to 525"),
        ((0, 0, (None, ["gfx1100"]), NO_NVRTC, "7.0"), "AMD cards are not supported yet"),
        ((0, 0, CPU_ONLY, NO_NVRTC, None, True), "AMD cards are not supported yet"),
    ],
)
def test_a_card_that_is_left_idle_gets_a_warning(machine, setup, message):
    machine(*setup)
    with pytest.warns(UserWarning, match=f"(?s){message}"):
        assert cards.count_cards() == 0


@pytest.mark.filterwarnings("error")
def test_no_card_gets_no_warning(machine):
    machine(0, 0, CU130)
    assert cards.count_cards() == 0


def test_architectures_that_are_tied_run_nowhere_else():
    assert cards.runs_on("sm_90a", 90) and cards.runs_on("sm_100f", 103)
    assert not any([cards.runs_on("sm_100a", 103), cards.runs_on("compute_100f", 120), cards.runs_on("gfx90a", 90)])


@linux
def test_the_installed_nvrtc_is_found_and_a_missing_one_is_not(monkeypatch):
    bindings, major, known = cards._ask_nvrtc()
    assert bindings >= 12 and {75, 86, 90} <= set(known) and (70 in known) == (major == 12)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert cards._ask_nvrtc() == NO_NVRTC


@pytest.mark.gpu
def test_the_driver_and_torch_describe_the_same_card():
    setup, card = cards.find_setup(), torch.cuda.get_device_properties(0)
    assert (setup.card, setup.architecture, setup.problem()) == (card.name, 10 * card.major + card.minor, None)


# ---- Sockets


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    def write(nodes, package=lambda node, cpu: node, core=lambda cpu: cpu):
        for node, cpus in enumerate(nodes):
            (tmp_path / f"node{node}").mkdir()
            for cpu in cpus:
                (topology := tmp_path / f"node{node}/cpu{cpu}/topology").mkdir(parents=True)
                (topology / "physical_package_id").write_text(f"{package(node, cpu)}\n")
                (topology / "thread_siblings_list").write_text(f"{core(cpu)}\n")

    monkeypatch.setattr(pool, "NODES", tmp_path)
    return write


def allow(monkeypatch, cpus, cores):
    monkeypatch.setattr(pool, "allowed_cpus", lambda: set(cpus))
    monkeypatch.setattr(pool, "cgroup_limits", lambda name: [])
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: cores)


def test_home_is_the_socket_with_the_most_allowed_cores(lay_out, monkeypatch):
    first, second = ({*range(start, start + 18), *range(start + 36, start + 54)} for start in (0, 18))
    lay_out([first, second, []], core=lambda cpu: cpu % 36)  # the last node is memory alone
    allow(monkeypatch, range(72), 36)
    assert pool.home_socket() == (first, 18) and pool.default_workers(beside_gpu=True) == 18
    allow(monkeypatch, range(10, 36), 36)
    assert pool.home_socket() == (set(range(18, 36)), 18)
    allow(monkeypatch, range(14, 22), 36)
    assert pool.default_workers(beside_gpu=False) == 8
    allow(monkeypatch, second, 36)
    assert pool.home_socket() is None


@pytest.mark.parametrize(
    ("nodes", "package"),
    [([], None), ([range(32)], lambda node, cpu: cpu), ([range(16), range(16, 32)], lambda node, cpu: 0)],
    ids=["no layout", "a socket for each CPU", "one socket in two nodes"],
)
def test_one_socket_has_no_home(lay_out, monkeypatch, nodes, package):
    lay_out(nodes, package)
    allow(monkeypatch, range(32), 32)
    assert pool.home_socket() is None and pool.default_workers(beside_gpu=False) == 32


def cpus_of_new_threads(size):
    """Of a pool that listens to a GPU, which makes all of its team threads of its own."""
    before, mailbox = set(os.listdir("/proc/self/task")), ffi.new("Mailbox *")
    team = pool.Pool(size, [(mailbox, ffi.NULL)])
    found = [os.sched_getaffinity(int(thread)) for thread in set(os.listdir("/proc/self/task")) - before]
    with team.at_home():
        found.append(os.sched_getaffinity(0))
    team.close()
    return found


@linux
def test_a_pool_that_fits_stays_at_home_and_its_caller_is_let_go(lay_out):
    allowed = os.sched_getaffinity(0)
    if len(allowed) < 2:
        pytest.skip("needs two CPUs")
    first, second = sorted(allowed)[:2]
    lay_out([[first], [second]])
    assert cpus_of_new_threads(1) == [{first}] * 2
    assert cpus_of_new_threads(2) == [allowed] * 3
    assert os.sched_getaffinity(0) == allowed


@linux
def test_the_real_layout_has_the_files_that_are_read():
    if not (topologies := list(pool.NODES.glob("node[0-9]*/cpu[0-9]*/topology"))):
        pytest.skip("this kernel shows no nodes")
    names = ["physical_package_id", "thread_siblings_list"]
    assert all((topology / name).is_file() for topology in topologies for name in names)
