"""Stands in for llama-bench. `settings.json` beside the script that starts it says how it behaves.

A token takes `step_s` and its file's size over `bytes_s`; it doesn't really wait that long.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

folder, arguments = Path(sys.argv[1]), sys.argv[2:]
settings = json.loads((folder / "settings.json").read_text())
gpus = settings.get("gpus", {})

if arguments == ["--list-devices"]:
    if settings.get("old"):
        print("usage: llama-bench [options]\n  -n, --n-gen <n>")
        sys.exit("error: invalid parameter for argument: --list-devices")
    print("Available devices:\n  BLAS: OpenBLAS (0 MiB, 0 MiB free)")
    for name, description in gpus.items():
        print(f"  {name}: {description} (24000 MiB, {settings.get('free_mib', 23000)} MiB free)")
    sys.exit()

flags = dict(zip(arguments[::2], arguments[1::2], strict=True))
with Path(flags["-m"]).open("rb") as model:
    header, size = model.read(200), model.seek(0, os.SEEK_END)
call = flags | {"pid": os.getpid(), "visible": os.environ.get("CUDA_VISIBLE_DEVICES"), "size": size}
with (folder / "calls.jsonl").open("a") as log:
    print(json.dumps(call), file=log)
calls = len((folder / "calls.jsonl").read_text().splitlines())

fault = settings.get("fault")
if calls > settings.get("after", 0) and settings.get("only", "").encode() in header:
    if fault == "hang":
        time.sleep(600)
    elif fault == "crash":
        print("ggml.c:1: GGML_ASSERT(ok) failed\n#0 main ()", file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "garbage":
        print('{"avg_ts": "fast"}')
        sys.exit()

context = int(flags["-d"])
time.sleep(context * settings.get("fill_s", 0))
seconds = settings.get("step_s", 0) + size / settings.get("bytes_s", 2e10)
seconds += context * settings.get("context_s", 0)
for name, times in settings.get("slow", {}).items():
    seconds *= times if name.encode() in header else 1
if settings.get("unsteady") and (folder / "calls.jsonl").read_text().count(f": {size}}}") % 2:
    seconds *= 3
speed = 1 / seconds
samples = [speed] * int(flags["-r"])
samples[0] /= settings.get("stall", 1)
record = {
    "build_commit": "abc1234",
    "build_number": settings.get("build", 7000),
    "cpu_info": "Some CPU",
    "gpu_info": "" if fault == "on cpu" else ", ".join(gpus.values()),
    "backends": settings.get("backends", "CPU"),
    "model_type": "llama ?B Q8_0",
    "devices": flags["-dev"],
    "n_gpu_layers": int(flags["-ngl"]),
    "n_threads": int(flags["-t"]),
    "type_k": flags["-ctk"],
    "type_v": flags["-ctv"],
    "n_prompt": int(flags["-p"]),
    "n_gen": int(flags["-n"]),
    "n_depth": context,
    "avg_ts": speed,
    "samples_ts": samples,
}
print("a driver's greeting", json.dumps(record), sep="\n")
