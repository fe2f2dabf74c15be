"""A config's layout, corrected by the checkpoint's own list of tensors.

The config gives each layer's kind and its cache. The list gives which matrices there are, their
shapes unless they are packed, and their bytes with every scale.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from gpubench.errors import InputError
from gpubench.models import modules
from gpubench.models.formats import F16, F32, block_format
from gpubench.models.layout import (
    EMBEDDING,
    HEAD,
    LAYER_EMBEDDING,
    ROUTER,
    Block,
    Layout,
    Reading,
    Tensor,
)
from gpubench.models.safetensors import Stored
from gpubench.ops import BF16, FP8, Format

_TOWER = re.compile(
    r"vision|visual|audio|(image|video)_|multi_modal|projector|connector|aligner|merger|^vit|^mlp1"
)
_PREDICTION_HEAD = re.compile(r"(^|\.)mtp")
_LAYER = re.compile(r"(?:^|\.)layers\.(\d{1,9})\.(.+)")
_EXPERT_NUMBER = re.compile(r"(?<=experts)\.\d+")
# A module, and which of its tensors this is: the weights, or what a quantiser stores beside them.
_MEMBER = re.compile(
    r"(.+?)(?:[._]((?:weight|qweight|trellis|blocks|bias|biases|scales?|qzeros|g_idx|su[h]?|sv[h]?"
    r"|SCB|mcg|mul1|(?:input|output|pre_quant)_(?:global_)?(?:scale|zero_point))"
    r"(?:(?<=weight)[._](?:packed|shape|format|g_idx|zero_point|\w*scale\w*|\w*absmax|\w*quant.*))?))?"
)
_PACKED = ("qweight", "trellis", "blocks", "weight_packed")
_UNPACKED = {"BF16": BF16, "F16": F16, "F32": F32, "F8_E4M3": FP8, "F8_E5M2": FP8}
_NOT_MULTIPLIED = re.compile(r"norm|conv(1d)?$|conv1d|A_log|bias|ape$|tid2eid|coefs$|[dt]2[dt]$")
_OUTER = {
    **dict.fromkeys(("embed_tokens", "embeddings", "word_embeddings", "tok_embeddings"), EMBEDDING),
    **dict.fromkeys(("lm_head", "head", "output"), HEAD),
    "embed": EMBEDDING,
    "embed_tokens_per_layer": LAYER_EMBEDDING,
}
_ROUTER = re.compile(r"(^|\.)(gate|router)(\.(gate|layer|linear|proj|wg))?$")
_FFN = re.compile(r"mlp|ffn|feed_forward|moe|expert")
_SCALES = 0.02  # What a format may take beyond its usual width, in group indices and row scales.
_AGREEMENT = 0.005


@dataclass
class _Module:
    """One linear layer with its scales, or the same one in all of a layer's experts."""

    bytes: int = 0
    params: int = 0
    """Of the weights; 0 where they are packed."""
    shape: tuple[int, ...] = ()
    format: Format | None = None
    is_packed: bool = False
    biases: int = 0

    def add(self, member: str | None, stored: Stored) -> None:
        shape = stored.shape or ()
        self.bytes += stored.bytes
        if member == "bias":
            self.biases += math.prod(shape)
        elif member in (None, "weight") and stored.dtype in _UNPACKED:
            self.params += math.prod(shape)
            self.shape, self.format = shape, _UNPACKED[stored.dtype]
        elif member in (None, "weight", *_PACKED):
            self.is_packed = True

    def is_matrix(self, name: str) -> bool:
        flat = not self.is_packed and sum(size > 1 for size in self.shape) < 2
        return not flat and self.bytes > 0 and not _NOT_MULTIPLIED.search(name)


_Group = dict[str, _Module]


def _matrices_named(name: str, block: Block) -> list[str]:
    """The matrices of a layer that a module may be."""

    def among(table: Mapping[str, tuple[str, ...]], leaf: str) -> list[str]:
        return [matrix for matrix, leaves in table.items() if leaf in leaves]

    parent, _, within = name.partition(".")
    leaf = name.rpartition(".")[2]
    if _ROUTER.search(name) and block.top_k:
        return [ROUTER]
    if kept := [matrix for matrix, ends in modules.KEPT.items() if name.endswith(ends)]:
        return kept
    if latent := among(modules.LATENT, leaf):
        return latent
    if parent == "mamba":  # Attention may run beside it, and has some of the same names.
        return among(modules.RECURRENT, within)
    if not _FFN.search(name) and (parent != "mixer" or block.mixer != "none"):
        return among(modules.ATTENTION, within) + among(modules.RECURRENT, within)
    has_dense = any(tensor.name == "ffn_down" for tensor in block.tensors)
    if "share" in name and not has_dense:
        suffix = "_shexp"
    elif block.top_k and (re.search("experts|switch_mlp", name) or not has_dense):
        suffix = "_exps"
    else:
        suffix = ""
    return [f"ffn_{part}{suffix}" for part in among(modules.MLP, leaf)]


def _format(module: _Module, params: int, expected: Format) -> Format:
    """A usual format if the module takes that many bytes or a few more, or else its own."""
    size = module.bytes - 2 * module.biases
    for format in (module.format or expected, expected):
        if 0 <= size - format.size(params) <= _SCALES * size:
            return format
    bits = max(math.floor(800 * size / params) / 100, 0.01)
    return block_format(f"{bits:.1f}-bit", 8, bits)


def _corrected(tensors: list[Tensor], module: _Module) -> list[Tensor]:
    """The tensors that are stored as one module, with its size and its format."""
    expected = sum(tensor.params for tensor in tensors)
    if module.params and module.params != expected:
        share = module.params / expected
        tensors = [t._replace(rows=max(round(t.rows * share), 1)) for t in tensors]
        if abs(sum(tensor.params for tensor in tensors) / module.params - 1) > _AGREEMENT:
            raise InputError(f"its {tensors[0].name} has a shape that the config can't give")
    format = _format(module, sum(tensor.params for tensor in tensors), tensors[0].format)
    return [tensor.stored_as(format) for tensor in tensors]


def _unforeseen(name: str, module: _Module, hidden: int, usual: Format) -> Tensor:
    """A matrix that the config doesn't show. If it is packed, it is as wide as its neighbours."""
    cols = module.shape[-1] if module.params else hidden
    params = module.params or round(8 * module.bytes / usual.bits)
    rows = max(params // cols, 2)
    return Tensor(name.replace("_exps", ""), rows, cols, 1, _format(module, rows * cols, usual))


def _rest(group: _Group, matrices: Iterable[Tensor]) -> Tensor:
    """Norms, biases and spare scales: every byte that is in no matrix."""
    params = sum(m.biases + (0 if m.is_matrix(name) else m.params) for name, m in group.items())
    size = sum(module.bytes for module in group.values()) - sum(t.bytes for t in matrices)
    params, size = max(params, 1), max(size, 0)
    usual = next((format for format in (BF16, F32) if format.size(params) == size), None)
    return Tensor("vectors", 1, params, 1, usual or Format("mixed", params, size, "bf16"))


def _block(block: Block, group: _Group, hidden: int) -> Block:
    left = {tensor.name: tensor for tensor in block.tensors if tensor.is_matrix}
    usual = max(left.values(), key=lambda t: t.params).format if left else BF16
    matrices: list[Tensor] = []
    for name, module in sorted(group.items()):
        if not module.is_matrix(name):
            continue
        candidates = dict.fromkeys(_matrices_named(name, block))
        if found := [left.pop(each) for each in candidates if each in left]:
            matrices += _corrected(found, module)
        elif re.search(r"(?<!shared_)experts|switch_mlp", name):
            raise InputError(f"the config has no experts like {name[:64]!r}")
        else:
            matrices.append(_unforeseen(name, module, hidden, usual))
    lacks_attention = block.attention and {"attn_q", "attn_output"} <= left.keys()
    lacks_experts = "ffn_up_exps" in left or "ffn_down_exps" in left
    if lacks_attention or lacks_experts or (left and not matrices):
        raise InputError("it lacks weights that the config has")
    return replace(block, tensors=(*matrices, _rest(group, matrices)))


def _outer(layout: Layout, tables: _Group, others: _Group) -> tuple[Tensor, ...]:
    expected = {tensor.name: tensor for tensor in layout.outer if tensor.is_matrix}
    if EMBEDDING in expected and EMBEDDING not in tables:
        raise InputError("it has no embedding")
    if layout.tied and HEAD in tables and tables[HEAD].bytes == tables[EMBEDDING].bytes:
        del tables[HEAD]  # A copy of the embedding, which engines don't load.
    expected.setdefault(HEAD, layout.head._replace(name=HEAD))
    tables = {name: module for name, module in tables.items() if name in expected}
    tensors = [t for name in tables for t in _corrected([expected[name]], tables[name])]
    return (*tensors, _rest(tables | others, tensors))


def _place(name: str, depth: int) -> tuple[int | str, str]:
    """A tensor's layer or other part of the checkpoint, and its name there."""
    if _TOWER.search(name):
        return "tower", name
    if "ngram_embedding" in name:  # It may be stored in parts, inside the layer that reads it.
        return "outer", f"embed_tokens_per_layer.{name.rpartition('.')[2]}"
    layer = _LAYER.search(name.replace("midlayer.", "layers.0."))
    if _PREDICTION_HEAD.search(name) or (layer and int(layer[1]) >= depth):
        return "mtp", ""
    return (int(layer[1]), _EXPERT_NUMBER.sub("", layer[2])) if layer else ("outer", name)


def _groups(tensors: Mapping[str, Stored], depth: int) -> dict[int | str, _Group]:
    groups: dict[int | str, _Group] = defaultdict(lambda: defaultdict(_Module))
    members: dict[str, tuple[str, str | None]] = {}
    for name, stored in tensors.items():
        place, within = _place(name[:256], depth)
        if within not in members:
            match = _MEMBER.fullmatch(within)
            members[within] = (match[1], match[2]) if match else (within, None)
        module, member = members[within]
        groups[place][module].add(member, stored)
    return groups


def corrected(layout: Layout, tensors: Mapping[str, Stored]) -> Reading:
    """`layout` has the formats that the config gives. An error says why the two don't match."""
    groups = _groups(tensors, len(layout.blocks))
    tables, others = {}, {}
    for name, module in groups["outer"].items():
        if table := _OUTER.get(name.rpartition(".")[2]):
            tables[table] = module
        elif module.is_matrix(name):
            groups[0][name] = module
        else:
            others[name] = module
    blocks = tuple(_block(block, groups[i], layout.hidden) for i, block in enumerate(layout.blocks))
    tower = groups["tower"].values()
    tower_bytes = sum(module.bytes for module in tower)
    is_packed = any(module.is_packed for module in tower)
    found = replace(
        layout,
        outer=_outer(layout, tables, others),
        blocks=blocks,
        mtp=layout.mtp if groups["mtp"] else (),
        vision_params=layout.vision_params
        if is_packed
        else sum(m.params + m.biases for m in tower),
        vision_bytes=tower_bytes,
        borrowed_head=None if HEAD in tables else layout.borrowed_head or _lent(layout),
    )
    if abs(found.params / layout.params - 1) <= _AGREEMENT:
        return Reading(found)
    note = (
        f"The checkpoint holds {found.params / 1e9:.2f}B parameters, and its config describes "
        f"{layout.params / 1e9:.2f}B. The weights follow the checkpoint, and the cache the config."
    )
    return Reading(found, (note,))


def _lent(layout: Layout) -> Tensor | None:
    """A draft whose checkpoint lacks the head in its config uses the target's."""
    return None if any(tensor.name == EMBEDDING for tensor in layout.outer) else layout.head
