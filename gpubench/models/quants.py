"""Quantisations by the names that people write, and file sizes that pin them."""

import difflib
import math
from functools import partial

from gpubench.errors import InputError
from gpubench.models import mixes
from gpubench.models.checkpoint import Quantisation, linear_recipe
from gpubench.models.formats import (
    F16,
    F32,
    bitsandbytes_4bit,
    grouped_int,
    mlx_affine,
    scaled,
    squash,
)
from gpubench.models.layout import ROUTER, Layout, Tensor
from gpubench.ops import BF16, FP8, INT4, INT8, MXFP4, NVFP4, Format

_UNIFORM = {"BF16": BF16, "F16": F16, "F32": F32, "int8": INT8, "int4": INT4}
_UNIFORM |= {f"MLX-{bits}bit": mlx_affine(bits) for bits in (3, 4, 6, 8)}
_LINEAR = {
    "FP8": FP8,
    "NVFP4": NVFP4,
    "MXFP4": MXFP4,
    "AWQ": grouped_int(4, 128),
    "GPTQ-Int4": grouped_int(4, 128),
    "GPTQ-Int8": grouped_int(8, 128),
    "W4A16": grouped_int(4, 128, zero_point=False),
    "W8A16": grouped_int(8, 128, zero_point=False),
    "bnb-NF4": bitsandbytes_4bit("nf4", scales_quantised=True),
}
_ALIASES = {
    **mixes.ALIASES,
    **dict.fromkeys(("FP16", "float16"), "F16"),
    **dict.fromkeys(("FP32", "float32"), "F32"),
    **dict.fromkeys(("AWQ-Int4", "Int4-AWQ", "AWQ-4bit"), "AWQ"),
    **dict.fromkeys(("GPTQ", "GPTQ-4bit"), "GPTQ-Int4"),
    **dict.fromkeys(("FP8-E4M3", "FP8-dynamic"), "FP8"),
    **dict.fromkeys(("NF4", "bnb-4bit"), "bnb-NF4"),
    "bfloat16": "BF16",
    "W8A8": "W8A16",
    "Q8": "Q8_0",
}
NAMES = (*_UNIFORM, *_LINEAR, *mixes.NAMES)
_SPELLINGS = {squash(name): name for name in NAMES} | {squash(a): n for a, n in _ALIASES.items()}

# How far a file's size may move the experts alone before it moves every matrix. Assumed.
_EXPERT_RANGE = (0.6, 1.5)


def quant_name(text: str) -> str:
    """The usual spelling of a quantisation's name."""
    key = squash(text)
    if name := _SPELLINGS.get(key) or _SPELLINGS.get(key.removeprefix("ud")):
        return name
    near = dict.fromkeys(_SPELLINGS[k] for k in difflib.get_close_matches(key[:40], _SPELLINGS))
    hint = f"did you mean {' or '.join(near)}?" if near else "try bf16, FP8, int4, Q4_K_M or AWQ"
    raise InputError(f"unknown quantisation {text!r}; {hint}")


def _uniform(format: Format, experts: Format, tensor: Tensor, layer: int | None) -> Format:
    if not tensor.is_matrix:
        return F32 if format is F32 else BF16
    return experts if tensor.is_expert else format


def named_quantisation(name: str, layout: Layout, gguf: bool | None) -> Quantisation:
    """The recipe of one of `NAMES`. `gguf` is as in `load`."""
    is_moe = layout.experts > 1
    if name == "MXFP4" and is_moe:
        if gguf is False:
            return Quantisation(name, partial(_uniform, BF16, MXFP4))
        return Quantisation(name, mixes.gguf_recipe("MXFP4_MOE", layout), is_gguf_mix=True)
    if name == "F16" and layout.traits.native_mxfp4 and gguf is not False:
        return Quantisation(name, partial(_uniform, F16, MXFP4))
    if name in _UNIFORM:
        return Quantisation(name, partial(_uniform, _UNIFORM[name], _UNIFORM[name]))
    if name in _LINEAR:
        return Quantisation(name, linear_recipe(_LINEAR[name]))
    return Quantisation(name, mixes.gguf_recipe(name, layout), is_gguf_mix=True)


def pin_size(layout: Layout, file_size_gib: float, *, experts_first: bool) -> Layout:
    """Rescale the matrices so that the weights take that size.

    Files of one name differ mostly in their experts, so those move first.
    """
    tensors = list(layout.tensors())
    size = file_size_gib * 2**30
    if layout.traits.mtp_in_files:
        tensors += [tensor for block in layout.mtp for tensor in block.tensors]
    bits = 8 * size / sum(tensor.params for tensor in tensors)
    if not 1 <= bits <= 33:
        raise InputError(
            f"a file of {file_size_gib:g} GiB would hold {bits:.3g} bits per weight of this "
            "model, and real files hold 1 to 33; check --file-size-gib"
        )

    def moves(tensor: Tensor) -> bool:
        return tensor.is_matrix and tensor.name != ROUTER

    size -= sum(tensor.bytes for tensor in tensors if not moves(tensor))
    if size <= 0:
        raise InputError(f"a file of {file_size_gib:g} GiB is too small for this model")
    experts = sum(tensor.bytes for tensor in tensors if moves(tensor) and tensor.is_expert)
    rest = sum(tensor.bytes for tensor in tensors if moves(tensor)) - experts
    low, high = _EXPERT_RANGE
    first = min(max((size - rest) / experts, low), high) if experts and experts_first else 1
    second = size / (first * experts + rest)

    def recipe(tensor: Tensor, layer: int | None) -> Format:
        factor = second * (first if tensor.is_expert else 1)
        moved = moves(tensor) and not math.isclose(factor, 1)
        return scaled(tensor.format, factor) if moved else tensor.format

    return layout.stored_as(recipe)
