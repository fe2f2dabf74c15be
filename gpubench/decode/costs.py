"""An engine's time for one step on one device, as a sum of named terms.

Only arithmetic operators appear here, so that the fit can pass whole arrays through the same code.
"""

from typing import NamedTuple

from gpubench.decode.work import Work
from gpubench.engines import Constants

WIDEST_TILE = 128
"""Assumed: the most tokens that one thread block of a matmul takes."""
FEW_TOKENS = 8
"""llama.cpp multiplies up to this many tokens one by one, and more of them as a tile."""
TOKEN_VARIETY = 0.75
"""Assumed: n consecutive tokens choose experts as n to this power of unrelated ones would."""
STEADY, BURSTY = 3, 2
"""Assumed: how well work hides behind reading, as the power in `_overlapped`. One token's
unpacking keeps pace with the loads; a tile is loaded, and then multiplied."""
REFERENCE_CLOCK = 2e9
"""The clock at which the cost of a kernel launch is stated."""


class Hardware(NamedTuple):
    """Rates a second, in bytes, cycles and FLOPs."""

    read: float
    clock: float
    cycles: float
    """Summed over the SMs."""
    fp32: float
    tensor: float
    tile: float
    """Tokens in one matrix instruction: 16 for `mma.sync`, 64 for Hopper's `wgmma`."""
    weights_time: float = 1.0
    experts_time: float = 1.0
    kv_time: float = 1.0
    state_time: float = 1.0
    """How long a byte of each kind takes, as a multiple of a healthy device's with this `read`."""
    launch_time: float = 1.0
    """The same for a kernel launch, at this `clock`."""
    fp8: float = 1.0
    fp4: float = 1.0
    """Matmuls in these formats, as a multiple of `tensor`. At 1 the weights must be unpacked."""
    threads: float = 1.0
    numa_nodes: float = 1.0
    """A CPU's. A GPU counts as one of each."""
    unpack_overlap: float = STEADY


class _Matrices(NamedTuple):
    """The dense weights of a step, or its experts."""

    reading_s: float
    bytes: float
    weights: float
    flops: float
    tokens: float
    """That meet each matrix."""
    wide: float
    fp8: float
    fp4: float
    nested: float
    """Shares of the weights, as in `Work`."""


def _experts_read(work: Work, engine: Constants) -> float:
    """As a share of those that uniform routing would touch. Real tokens share more experts, but
    an engine may read them for each token apart until there are enough tokens to sort."""
    tokens, idle = work.requests * work.tokens, 1 - work.routed_share
    unrelated = work.requests**engine.request_variety * work.tokens**TOKEN_VARIETY
    apart = engine.apart_tokens**4 / (engine.apart_tokens**4 + tokens**4)
    touched = apart * tokens * work.routed_share + (1 - apart) * (1 - idle**unrelated)
    share: float = touched / (1 - idle**tokens)
    return share


def _overlapped(memory: float, arithmetic: float, power: float) -> float:
    """Loads and arithmetic overlap, though least well where they take equally long."""
    total: float = (memory**power + arithmetic**power) ** (1 / power)
    return total


def _native(fp8: float, fp4: float, device: Hardware) -> float:
    """The share of the weights that matrix units take as they are stored."""
    return fp8 * (device.fp8 > 1) + fp4 * (device.fp4 > 1)


def _seconds_per_flop(each: _Matrices, device: Hardware, engine: Constants) -> float:
    narrow = 1 - each.wide - each.fp8 * (1 - 1 / device.fp8) - each.fp4 * (1 - 1 / device.fp4)
    tensor = each.wide * engine.wide_product_cost + narrow * engine.product_tensor_cost
    scaled = 1 - each.wide + each.nested * engine.nested_cost
    return tensor / device.tensor + scaled * engine.product_fp32_cost / device.fp32


def _arithmetic(each: _Matrices, work: Work, device: Hardware, engine: Constants) -> float:
    """What unpacking and multiplying add to the time of reading these matrices."""
    cycle_s = each.weights * (1 - _native(each.fp8, each.fp4, device)) / device.cycles
    unpacking = cycle_s * engine.unpack_cycles * (1 + each.nested * engine.nested_cost)
    padding = each.bytes * device.tile * engine.tile_cost / device.tensor
    # One token's multiplications are part of unpacking.
    further = each.flops * (1 - 1 / (work.requests * work.tokens))
    few = (each.tokens - 1) / (1 + (each.tokens - 1) / FEW_TOKENS)
    multiplying = further * _seconds_per_flop(each, device, engine)
    multiplying += cycle_s * few * engine.few_tokens_cycles
    one_token = _overlapped(each.reading_s, unpacking + padding, device.unpack_overlap)
    return _overlapped(one_token, multiplying, BURSTY) - each.reading_s


def _launches(work: Work, device: Hardware, engine: Constants) -> float:
    more = (1 - 1 / (work.requests * work.tokens)) * engine.batch_kernels
    more += _native(work.dense_fp8, work.dense_fp4, device) * engine.narrow_kernels
    kernels = work.kernels * (1 + more) + work.moe_layers * engine.moe_kernels
    # On a CPU a kernel ends at a barrier, which takes longer with more threads.
    each_us = engine.kernel_us * device.threads**0.5 * REFERENCE_CLOCK / device.clock
    host_us = (work.outputs > 0) * (engine.host_us + (work.outputs - 1) * engine.output_us)
    seconds: float = (kernels * each_us * device.launch_time + host_us) / 1e6
    return seconds


def _attending(work: Work, device: Hardware, engine: Constants) -> float:
    """A request's first new token has a kernel of its own, and the rest are matmuls."""
    first = work.attention_flops / work.tokens
    rest = work.attention_flops - first
    on_fma = first * engine.attention_cost + rest * engine.prompt_attention_fp32_cost
    on_tensor = first * engine.attention_tensor_cost + rest * engine.prompt_attention_cost
    return on_fma / device.fp32 + on_tensor / device.tensor


def step_terms(work: Work, device: Hardware, engine: Constants) -> dict[str, float]:
    """Seconds by term. `arithmetic` is what unpacking and multiplying add to reading weights."""
    tokens = work.requests * work.tokens
    per_byte = device.numa_nodes**engine.numa_loss / (device.read * engine.read_share)
    dense = _Matrices(
        reading_s=work.dense_bytes * per_byte * device.weights_time,
        bytes=work.dense_bytes,
        weights=work.dense_weights,
        flops=work.dense_flops + work.head_flops,
        tokens=tokens,
        wide=work.dense_wide,
        fp8=work.dense_fp8,
        fp4=work.dense_fp4,
        nested=work.dense_nested,
    )
    read, tile = _experts_read(work, engine), 1 / (1 / tokens + 1 / WIDEST_TILE)
    per_expert_byte = read * per_byte * device.experts_time
    experts = _Matrices(
        reading_s=work.expert_bytes * per_expert_byte,
        bytes=work.expert_bytes * read,
        weights=work.expert_weights * read,
        flops=work.expert_flops + 2 * work.expert_weights * read * tile * engine.expert_padding,
        tokens=tokens * work.routed_share / (read * (1 - (1 - work.routed_share) ** tokens)),
        wide=work.wide_expert_bytes / (work.expert_bytes + 1),
        fp8=work.expert_fp8,
        fp4=work.expert_fp4,
        nested=work.expert_nested,
    )
    slow_gather_s = work.wide_expert_bytes * engine.wide_expert_cost * per_expert_byte / tokens
    arithmetic = sum(_arithmetic(each, work, device, engine) for each in (dense, experts))
    activations = work.kernels * work.hidden * (tokens - 1) * engine.activation_bytes
    cache_s = work.kv_bytes * per_byte * device.kv_time * engine.kv_cost

    states = (work.state_bytes - work.mamba_bytes) * engine.state_passes
    states += work.mamba_bytes * engine.mamba_passes
    # A state is written for each drafted token, so that a rejected one can be undone.
    states += work.state_bytes / 2 * work.drafted
    later_state_flops = work.state_flops * (1 - 1 / work.tokens) * engine.prompt_state_cost
    return {
        "weights": dense.reading_s,
        "experts": experts.reading_s + slow_gather_s,
        "arithmetic": arithmetic + activations / device.read,
        "launches": _launches(work, device, engine),
        "kv": _overlapped(cache_s, _attending(work, device, engine), BURSTY),
        "state": states * per_byte * device.state_time + later_state_flops / device.fp32,
    }
