"""Two cards emulated on one: each stage gets half of its multiprocessors, through a green context.

The halves still share the card's memory bandwidth, its L2 cache and its link.
"""

from contextlib import contextmanager
from functools import cache
from itertools import count
from unittest import mock

import torch
from cuda.bindings import driver

from strata_nb.ops.driver import call
from strata_nb.ops.gpu import Gpu


@cache
def halves(index):
    """A green context for each half, and the multiprocessors in one."""
    card = call("cuDeviceGet", index)
    whole = call("cuDeviceGetDevResource", card, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    parts = call("cuDevSmResourceSplitByCount", 2, whole, 0, whole.sm.smCount // 16 * 8)  # they come in eights
    descriptions = [call("cuDevResourceGenerateDesc", [part], 1) for part in parts]
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM.value
    return [call("cuGreenCtxCreate", each, card, flags) for each in descriptions], parts[0].sm.smCount


@contextmanager
def half_cards():
    """An engine of two stages that is loaded inside it runs on the two halves of their card."""
    turns = count()

    def take_half(gpu):
        contexts, multiprocessors = halves(gpu.torch_device.index)
        context, flags = contexts[next(turns) % 2], driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        torch.cuda.synchronize(gpu.torch_device)
        streams = [int(call("cuGreenCtxStreamCreate", context, flags, priority)) for priority in (0, -1)]
        gpu.stream, gpu.beside = (torch.cuda.ExternalStream(each, gpu.torch_device) for each in streams)
        gpu.resident_blocks, gpu.name = 2 * multiprocessors, f"{multiprocessors} multiprocessors of an {gpu.name}"

    with mock.patch.object(Gpu, "take_own_stream", take_half):
        yield
