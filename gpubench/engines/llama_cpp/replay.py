"""How fast a model would decode in the user's llama.cpp, from a run of its scale model."""

import time
from dataclasses import dataclass, replace
from statistics import median

from gpubench.engines.llama_cpp.bench import Build, LlamaBench
from gpubench.engines.llama_cpp.scale import ScaleModel, scale_model
from gpubench.engines.llama_cpp.suite import (
    DISK_BYTES,
    HUNG_S,
    UNKNOWN_CACHE_BYTES,
    time_step,
    tokens_in,
)
from gpubench.engines.results.run import Run
from gpubench.errors import InputError
from gpubench.measure.run import Progress
from gpubench.models import Model
from gpubench.models.formats import GGML
from gpubench.profile import noise

CPU_READ = 600 * 10**6
"""What a token should read on a CPU. On a GPU, as much as fits. Assumed."""
REPETITIONS = 5
TIMED_S, FILL_S = 10.0, 60.0

# The formats that llama.cpp has no cache in, and its nearest.
_NEAREST_KV = {"int8": "q8_0", "fp8": "q8_0", "int4": "q4_0", "nvfp4": "q4_0"}


@dataclass(frozen=True, kw_only=True)
class ScaledSpeed:
    tok_s: float
    """The full model's: the median over the repetitions."""
    spread: float
    """The repetitions' robust standard deviation, as a share of the median."""
    scale: ScaleModel
    scale_tok_s: float
    """What the scale model reached at `measured_context`."""
    measured_context: int
    """Less than was asked for, if filling all of it would have taken too long."""
    kv_type: str
    """As llama.cpp names it."""
    step_s: float
    """What the host spends on a token of any model, which was counted once. 0 on a CPU."""
    build: Build
    run: Run
    """What llama-bench recorded of its settings, with the full model's speed."""
    notes: tuple[str, ...]


def _kv_type(model: Model, kv_type: str | None) -> tuple[str, list[str]]:
    """llama.cpp's default is f16, whatever a checkpoint's own cache is."""
    format = model.cache_format(kv_type or "f16")
    if format.bits == 16:
        return "bf16" if (kv_type or "").lower().startswith("b") else "f16", []
    name = _NEAREST_KV.get(format.name, format.name.lower())
    if GGML[name.upper()].bits == format.bits:
        return name, []
    return name, [f"llama.cpp has no {format.name} KV cache, so this is its speed with {name}."]


def replay_model(
    bench: LlamaBench,
    model: Model,
    cache_bytes: int | None,
    *,
    context: int = 0,
    kv_type: str | None = None,
    batch: int = 1,
    timed_s: float = TIMED_S,
    fill_s: float = FILL_S,
    progress: Progress | None = None,
) -> ScaledSpeed:
    """The speed that `model` would have if all of it fitted on the device.

    It decodes for about `timed_s`, after filling the context for at most about `fill_s`.
    """
    if batch != 1:
        raise InputError(
            "llama-bench decodes one request at a time; leave out --batch, or use `predict`"
        )
    kv_type, notes = _kv_type(model, kv_type)
    model.kv_cache_bytes(context)  # Refuses a context that is out of range.
    report = progress or (lambda *_: None)
    budget = min(bench.room(), DISK_BYTES)
    read = budget if bench.on_gpu else CPU_READ
    scale = scale_model(model, budget, cache_bytes or UNKNOWN_CACHE_BYTES, read)

    report(0, 3, "writing the scale model")
    step_s = 1 / max(time_step(bench).samples) if bench.on_gpu else 0
    with bench.written(scale.model) as file:
        report(1, 3, "trying it")
        tried = bench.time(*file, tokens=2, timeout_s=2 * HUNG_S)
        tokens = tokens_in(timed_s / REPETITIONS, tried.tok_s)
        # Some builds fill the context again for each repetition.
        limit_s = 2 * HUNG_S + 4 * timed_s + (2 * REPETITIONS * fill_s if context else 0)
        deadline = time.monotonic() + limit_s
        wanted = scale.context_for(context, kv_type)
        reached = bench.deepest_context(
            *file, wanted, fill_s=fill_s, load_s=tried.untimed_s, deadline=deadline
        )
        report(2, 3, "timing it")

        def token_times(depth: int) -> list[float]:
            filling = int(timed_s * tried.tok_s / tokens)
            timing = bench.time(
                *file,
                tokens=tokens,
                context=depth,
                kv_type=kv_type,
                repetitions=REPETITIONS if depth else max(filling, REPETITIONS),
                timeout_s=limit_s,
            )
            return [1 / speed for speed in timing.samples]

        measured = seconds = token_times(reached)
        if reached < wanted:
            empty_s = median(token_times(0))
            stretch = scale.model.kv_cache_bytes(wanted) / scale.model.kv_cache_bytes(reached)
            seconds = [each + max(each - empty_s, 0) * (stretch - 1) for each in measured]
            notes.append(
                f"Filling a context of {context:,} tokens would take too long here. "
                f"The speed is extrapolated from contexts of 0 and {reached:,}."
            )
    report(3, 3, "")
    speeds = [1 / scale.full_seconds(each, context, kv_type, step_s) for each in seconds]
    tok_s = median(speeds)
    spread = noise.robust_sigma(speeds) / tok_s
    layers = len(model.layers) + 1 if bench.on_gpu else None
    return ScaledSpeed(
        tok_s=tok_s,
        spread=spread,
        scale=scale,
        scale_tok_s=1 / median(measured),
        measured_context=reached,
        kv_type=kv_type,
        step_s=step_s,
        build=tried.build,
        run=replace(tried.run, tok_s=tok_s, spread=spread, context=context, gpu_layers=layers),
        notes=(*scale.notes, *notes),
    )
