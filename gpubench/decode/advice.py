"""What to tell a user about each cause of an odd speed. `diagnosis.py` fills in the braces."""

_ANY_ENGINE = {
    "host_memory": (
        "{spilled_gb:.1f} GB is outside the device's memory, so the host sets the speed. Close "
        "other programs so that none of it is read from disk, give the host's real bandwidth "
        "with --host-bandwidth, or choose a smaller quantisation."
    ),
    "swapping": (
        "The model needs {needed_gb:.1f} of {usable_gb:.1f} GB, so part of it may be read from "
        "disk. Watch `vmstat 1` while it runs, and close other programs."
    ),
    "longer_context": (
        "Your speed may be of a longer context (this assumes {context:,} tokens), or may include "
        "the time for the prompt. Give --context, and compare the speed of generation alone."
    ),
    "busy": (
        "Other work may have shared the machine. Check `top` and the GPU's process list, and "
        "measure again when both are idle."
    ),
    "faulty_device": (
        "The device may be throttled, in a power-saving mode or faulty. Watch its clocks under "
        "load; on an NVIDIA card, `gpubench verify` checks this."
    ),
    "prefill": (
        "It may be the speed of reading the prompt (prefill), which should be about "
        "{prefill_tok_s} tok/s. Give the speed of generation."
    ),
    "batch_total": (
        "It may be the total of several requests. Give one request's speed, and their number "
        "with --batch."
    ),
    "less_offloading": (
        "The prediction has {spilled_gb:.1f} GB outside the device's memory. Your engine may "
        "keep less there, or your host may be faster than {host_gb_s:g} GB/s (--host-bandwidth)."
    ),
    "smaller_model": (
        "It may have been a smaller model or quantisation than {model}. Check what the engine "
        "loaded, and give that model and --quant."
    ),
    "speculation": (
        "Speculative decoding (a draft model or multi-token prediction) may have been on. "
        "Turn it off, or describe it with `predict --draft`."
    ),
    "slow_profile": (
        "The machine may have been busy when its profile was measured. Run `gpubench calibrate` "
        "again when it is idle."
    ),
    "faster_device": (
        "It may have run on a faster device than {device}, or on several. Check which ones the "
        "engine's log names."
    ),
}
_LLAMA_CPP = {
    "vector_instructions": (
        "The build may not use the CPU's vector instructions, as some packaged ones don't. Look "
        "for AVX2 or NEON in the `system_info` line of llama-server's log, and rebuild llama.cpp "
        "with -DGGML_NATIVE=ON."
    ),
    "wrong_device": (
        "It may have run on the CPU (at most about {host_tok_s} tok/s) or another GPU: a GPU "
        "build that finds no GPU falls back without an error. Check that "
        "`llama-bench --list-devices` shows {device}, and choose it with -dev."
    ),
    "layers_on_host": (
        "Some layers or experts may have run on the CPU. Run with -ngl 999 and without "
        "--n-cpu-moe, and check that the log says `offloaded {layers}/{layers} layers`."
    ),
    "memory_full": (
        "The GPU's memory may have been full, and some drivers then use host memory without an "
        "error. This needs {needed_gb:.1f} of {usable_gb:.1f} GB: close other programs on the "
        "GPU, or set a smaller context size."
    ),
    "threads": (
        "The number of threads may be wrong{threads}. Set -t to the number of physical cores "
        "that the process may use."
    ),
    "flash_attention": "Flash attention may be off, which slows long contexts. Run with -fa 1.",
    "backend": (
        "The build may be old, or its {backend} back end slow on this card. Try a current "
        "release, and another back end if the card has one."
    ),
}
_SERVERS = {
    "wrong_device": (
        "The server may have run on another device than {device}. Check its log and "
        "CUDA_VISIBLE_DEVICES."
    ),
    "layers_on_host": (
        "Some weights may have been in host memory. Start the server without --cpu-offload-gb."
    ),
    "graphs_off": (
        "CUDA graphs may be off. Start the server without --enforce-eager (vLLM) or "
        "--disable-cuda-graph (SGLang)."
    ),
    "backend": (
        "The release may be old, or lack a fast kernel for this quantisation on this card. "
        "Look for a fallback warning in its log, and try a current release."
    ),
}

ADVICE = {"llama.cpp": _ANY_ENGINE | _LLAMA_CPP, "servers": _ANY_ENGINE | _SERVERS}
"""By `Engine.family`, then by `Cause.kind`. A cause that a family lacks is never given for it."""
