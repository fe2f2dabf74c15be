"""Bandwidth: one pass over arrays far larger than the cache."""

from typing import Literal, TypeAlias

from gpubench.measure.harness import Benchmark, Ready, tuned
from gpubench.measure.rig import Rig
from gpubench.measure.staging import stage
from gpubench.ops import Stream
from gpubench.profile import registry

Kind: TypeAlias = Literal["read", "write", "copy", "triad"]
METRICS: dict[Kind, registry.Metric] = {
    "read": registry.READ,
    "write": registry.WRITE,
    "copy": registry.COPY,
    "triad": registry.TRIAD,
}
PAGE_BYTES = 4096
# Where memory comes in blocks, launches take turns on several arrays, two to a block.
BLOCK_SHARE = 0.499
ONE_STREAM = "fixed"
"""The CPU read's shape in which each thread goes straight through its part, with no prefetching."""


def stream(kind: Kind) -> Benchmark:
    def prepare(rig: Rig, seconds: float) -> Ready:
        wanted = max(rig.sized(Stream(kind, rig.tuning.stream_bytes)).size, 2 * rig.cold_bytes)
        arrays = Stream(kind, 1).bytes
        total = min(wanted, rig.room) // arrays
        size = max(1, min(total, int(BLOCK_SHARE * rig.block_bytes)) // PAGE_BYTES) * PAGE_BYTES
        uses = max(1, min(round(total / size), rig.capacity(size) // arrays))
        op = Stream(kind, size)
        staged = stage(rig, op, uses)
        ready = tuned(rig, [staged], seconds, op)
        if plain_s := staged.trial_s.get(ONE_STREAM):
            share = min(staged.trial_s.values()) / plain_s
            ready.params[registry.ONE_STREAM_SHARE] = float(f"{share:.2g}")
        return ready

    is_read = kind == "read"
    return Benchmark(METRICS[kind].name(), prepare, weight=8 if is_read else 4, quick=is_read)


def benchmarks(rig: Rig) -> list[Benchmark]:
    return [stream(kind) for kind in METRICS]
