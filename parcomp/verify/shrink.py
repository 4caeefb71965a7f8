"""Makes a small copy of a transformers config that keeps what could make a plan go wrong.

It goes by the conventions of attribute names, never by model class, and leaves alone what it does not know.
"""

import copy
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from parcomp.trace.huggingface import is_config
from parcomp.verify import routing

Config = TypeVar("Config")
Fields = dict[str, Any]

VOCABULARY = 127  # prime, so that no number of ranks divides it
WINDOW = 5  # shorter than any length that a test uses
POSITIONS = 128

# Widths are multiples of this, since the bf16 grouped GEMM wants rows of whole 16 bytes.
_ALIGNMENT = 8
_FEED_FORWARD, _NARROW = 96, 32
# With more, the feed-forward would be so much narrower than the model that tensor parallelism left it whole.
_MOST_HEADS = 16
_EXPERTS, _CHOSEN, _EXPERT_GROUPS = 8, 2, 4

# Patterns that match whole attribute names.
_LAYERS = r"(num|n)_(hidden_|encoder_|decoder_|global_)?(layers?|blocks)|(en|de)coder_layers|depth"
_LAYERS += r"|conf_num_hidden_layers|num_layers_per_stack"
_LAYER_INDICES = r".*_(layers|layer_ids|layers?_indices|idxs|indexes)"
_SOURCE_LAYERS = r".*_source_layers"
_FIRST_LAYERS = r"first_k_dense_replace|num_dense_(layers|blocks)|max_window_layers|.*layer_start_index"
_LAST_LAYERS = r"num_kv_shared_layers"
_HIDDEN = r"hidden_size|d_model|n_embd|emb_dim|embed_dim|dim|embedding_dim"
_HEADS = r"(num_|n_)(attention_)?heads?|((num_)?(en|de)coder_|conf_num_)?attention_heads"
_KV_HEADS = r"num_(key_value|kv)_heads|kv_n_heads|num_query_groups"
_HEAD_WIDTH = r"head_dim|d_kv|d_head|dim_head|kv_channels|attention_head_size"
_OTHER_HEADS = r".*_heads(_per_layer)?"
_OTHER_HEAD_WIDTHS = r".*(head_?dim|d_head|head_size)|rotary_dim"
_EXPERT_WIDTHS = r".*(moe|expert|shared).*_size"
_FEED_FORWARDS = r".*(intermediate|ffn|feed_forward|mlp).*(size|dim).*|d_?ff|[dn]_inner|dim_ff|hidden_dim"
_OTHER_WIDTHS = r".*(_dim|_width|rank|_channels?|hidden_size.*|(embedding|input|output|latent|proj)_size)"
_STATES = r".*(state_size|d_state)"
_EXPERT_COUNTS = f"{routing.EXPERTS}|zero_expert_num"
_CHOSEN_COUNTS = f"{routing.PICKED_EXPERTS}|{routing.PICKED_GROUPS}"
_WINDOWS = r"(sliding_|attention_|keep_)?window(_size)?|attention_chunk_size|local_attention(_window_len)?"
_CHUNKS = r"(mamba_)?chunk_size|index_topk"
_POSITIONS = r"max_(position_embeddings|seq_len|(source|target)_positions)|n_(positions|ctx)|context_length"
_RANDOM = r".*(dropout|pdrop|layerdrop|drop_path|drop_rate|jitter|noise).*"


def shrink(config: Config, layers: int = 2) -> Config:
    """A config for a model of about a million parameters or fewer, with nothing random in its forward.

    It keeps at least so many layers.
    """
    small = copy.deepcopy(config)
    _shrink(small, widths={}, tokens={}, layers=layers)
    return small


def _shrink(config: Any, widths: dict[int, int], tokens: dict[int, int], layers: int) -> None:
    """`widths` and `tokens` say what each hidden size and token id became, so that the parts still fit."""
    fields = vars(config)
    overrides = _take_layer_overrides(config)
    before = dict(fields)
    kept = _cut_layers(fields, overrides, layers)
    _narrow_attention(fields, widths)
    for part in filter(is_config, before.values()):
        _shrink(part, widths, tokens, layers)
    _narrow_the_rest(fields, before, widths)
    _fit_state_space_heads(fields)
    _fit_rotary(fields, before)
    _shrink_images(fields, before)
    _shrink_vocabulary(fields, tokens)
    for name, value in fields.items():
        if re.fullmatch(_RANDOM, name) and type(value) in (int, float):
            fields[name] = type(value)(0)
    if hidden := _first(fields, _HIDDEN):
        # The usual 0.02 would make attention this narrow almost uniform, and blind to positions.
        fields.update({name: hidden**-0.5 for name in ("initializer_range", "init_std") if fields.get(name)})
    if overrides:
        config.per_layer_config = {
            new: {name: _like(name, value, before, fields) for name, value in overrides[old].items()}
            for new, old in enumerate(kept)
            if old in overrides
        }


def _numbers(fields: Fields, pattern: str) -> Iterator[tuple[str, int]]:
    for name, value in list(fields.items()):
        if type(value) is int and value > 0 and re.fullmatch(pattern, name):
            yield name, value


def _first(fields: Fields, pattern: str) -> int:
    """The first positive number under a matching name, or 0."""
    return next((value for _, value in _numbers(fields, pattern)), 0)


def _change(fields: Fields, pattern: str, change: Callable[[int], int]) -> None:
    """Changes each matching positive number, also in a list of them."""

    def changed(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(changed, value))
        return change(value) if type(value) is int and value > 0 else value

    fields.update({name: changed(value) for name, value in fields.items() if re.fullmatch(pattern, name)})


def _aligned(width: float) -> int:
    return max(round(width / _ALIGNMENT), 1) * _ALIGNMENT


def _take_layer_overrides(config: Any) -> dict[int, Fields]:
    if not getattr(config, "is_heterogeneous", False):
        return {}
    overrides = {int(index): own for index, own in config.to_dict()["per_layer_config"].items()}
    config.per_layer_config = None
    return overrides


def _like(name: str, value: Any, before: Fields, after: Fields) -> Any:
    """One layer's own value, scaled as the common one was."""
    if type(value) is not int:
        return value
    if type(before.get(name)) is not int:
        return min(value, WINDOW if re.fullmatch(_WINDOWS, name) else _NARROW)
    return max(value * after[name] // before[name], 1)


def _cut_layers(fields: Fields, overrides: dict[int, Fields], least: int) -> list[int]:
    """Keeps the first layer of each kind, and `least` or more. Returns the indices that they had."""
    count = _first(fields, _LAYERS) or len(fields.get("layer_types") or fields.get("layers_block_type") or ())
    lists = {name: value for name, value in fields.items() if isinstance(value, list | tuple) and value}
    per_layer = {name: value for name, value in lists.items() if len(value) == count > 2}
    indices = {
        name: value
        for name, value in lists.items()
        if re.fullmatch(_LAYER_INDICES, name) and all(type(i) is int for i in value)
        if name not in per_layer or list(value) == list(range(count))
    }
    per_layer = {name: value for name, value in per_layer.items() if name not in indices}
    first, last = dict(_numbers(fields, _FIRST_LAYERS)), dict(_numbers(fields, _LAST_LAYERS))

    def kind(i: int) -> str:
        # A list of many values, such as a rate that rises with depth, does not sort layers into kinds.
        listed = [value[i] for value in per_layer.values() if len(set(map(repr, value))) <= 4]
        ends = [i < n for n in first.values()], [i >= count - n for n in last.values()]
        return repr((listed, [i in value for value in indices.values()], ends, overrides.get(i)))

    kept = sorted({kind(i): i for i in reversed(range(count))}.values())
    kept = sorted([*kept, *(i for i in range(count) if i not in kept)][: max(len(kept), least)])
    _change(fields, _LAYERS, lambda n: len(kept) if n == count else min(n, 2))
    fields.update({name: type(value)(value[i] for i in kept) for name, value in per_layer.items()})
    fields.update({name: [kept.index(i) for i in value if i in kept] for name, value in indices.items()})
    for name in (name for name in per_layer if re.fullmatch(_SOURCE_LAYERS, name)):
        fields[name] = [kept.index(i) if i in kept else own for own, i in enumerate(fields[name])]
    fields.update({name: sum(i < n for i in kept) for name, n in first.items()})
    fields.update({name: sum(i >= count - n for i in kept) for name, n in last.items()})
    _change(fields, r".*layer_end_index", lambda n: sum(i <= n for i in kept) - 1)
    _change(fields, r".*_layer_(period|step)|.*_every_n_layers|.*_sparse_step", lambda n: min(n, 2))
    _change(fields, r".*_layer_offset", lambda n: 1)
    return kept


def _fewer_heads(heads: int, kv_heads: int) -> tuple[int, int]:
    """Counts that the same small degrees divide, grouped in the same way, and as near in ratio as may be."""
    if heads <= _MOST_HEADS:
        return heads, kv_heads

    def lost(old: int, new: int) -> int:
        return sum((old % degree == 0) != (new % degree == 0) for degree in (2, 3, 4, 8))

    def distance(pair: tuple[int, int]) -> tuple[Any, ...]:
        h, g = pair
        grouping = (h == g, g == 1) != (heads == kv_heads, kv_heads == 1)
        return grouping, lost(kv_heads, g), lost(heads, h), abs(math.log(h / g * kv_heads / heads)), h

    pairs = ((h, g) for h in range(4, _MOST_HEADS + 1) for g in range(1, h + 1) if h % g == 0)
    return min(pairs, key=distance)


def _narrow_attention(fields: Fields, widths: dict[int, int]) -> None:
    hidden, heads = _first(fields, _HIDDEN), _first(fields, _HEADS)
    if not heads:
        _change(fields, _HIDDEN, lambda n: widths.setdefault(n, min(n, 64)))
        return
    parts: list[Any] = [vars(part) for part in fields.values() if is_config(part)]
    holders = [fields, *(part for part in parts if not _first(part, _HEADS))]
    kv_heads = max(_first(holder, _KV_HEADS) for holder in holders) or heads
    few, few_kv = _fewer_heads(heads, kv_heads)
    width = _aligned(64 / few)
    old_width = _first(fields, _HEAD_WIDTH) or hidden // heads or width
    _change(fields, _HEADS, lambda n: few if n == heads else min(n, few))
    for holder in holders:
        _change(holder, _KV_HEADS, lambda n: few_kv)
    if hidden:
        widths[hidden] = few * width
        _change(fields, _HIDDEN, lambda n: few * width if n == hidden else min(n, _FEED_FORWARD))

    def scaled(n: int) -> int:
        return min(_aligned(n * width / old_width), 2 * width)

    _change(fields, f"{_HEAD_WIDTH}|{_OTHER_HEAD_WIDTHS}|query_pre_attn_scalar", scaled)
    if _first(fields, "qk_head_dim"):
        fields["qk_head_dim"] = fields["qk_nope_head_dim"] + fields["qk_rope_head_dim"]


def _narrow_the_rest(fields: Fields, before: Fields, widths: dict[int, int]) -> None:
    done = f"{_HIDDEN}|{_HEADS}|{_KV_HEADS}|{_HEAD_WIDTH}|{_OTHER_HEAD_WIDTHS}"
    rest = {name: value for name, value in fields.items() if not re.fullmatch(done, name)}
    hidden = _first(before, _HIDDEN)
    most = max((n for _, n in _numbers(rest, _OTHER_HEADS)), default=0)
    is_of_experts = _first(rest, _EXPERT_COUNTS) and not _first(rest, "moe_intermediate_size")

    def other_width(n: int) -> int:
        return widths.get(n) or (2 * widths[hidden] if n == 2 * hidden else min(n, _NARROW))

    def other_heads(n: int) -> int:
        # One factor for all of them keeps the ratio of a linear attention's key and value heads.
        return max(n * min(most, 8) // most, 1) if most else _first(fields, _HEADS)

    # The first pattern that matches a name decides.
    for pattern, change in (
        (_EXPERT_WIDTHS, lambda n: min(n, _NARROW)),
        (_FEED_FORWARDS, lambda n: min(n, _NARROW if is_of_experts else _FEED_FORWARD)),
        (_STATES, lambda n: min(n, 8)),
        (_OTHER_WIDTHS, other_width),
        (_OTHER_HEADS, other_heads),
        (_EXPERT_COUNTS, lambda n: min(n, _EXPERTS)),
        (_CHOSEN_COUNTS, lambda n: min(n, _CHOSEN)),
        (routing.GROUPS, lambda n: min(n, _EXPERT_GROUPS)),
        (_WINDOWS, lambda n: min(n, WINDOW)),
        (_CHUNKS, lambda n: min(n, 8)),
        (r".*_iters", lambda n: min(n, 2)),
        (_POSITIONS, lambda n: min(n, POSITIONS)),
    ):
        matching = {name: rest.pop(name) for name in list(rest) if re.fullmatch(pattern, name)}
        _change(matching, pattern, change)
        fields.update(matching)


def _fit_state_space_heads(fields: Fields) -> None:
    """A state-space layer's heads make up its inner width, which is a multiple of the hidden size."""
    expand = _first(fields, r"mamba_expand|expand")
    if not expand:
        return
    hidden = _first(fields, _HIDDEN)
    inner = expand * hidden
    _change(fields, r"mamba_d_ssm", lambda n: inner)
    own = "mamba_" if any(name.startswith("mamba_") for name in fields) else ""
    count = rf"{own}(n|num)_heads|n_mamba_heads"
    if heads := math.gcd(_first(fields, count), 8) if _first(fields, count) else 0:
        _change(fields, count, lambda n: heads)
        _change(fields, rf"{own}(d_head|head_?dim)", lambda n: inner // heads)
        _change(fields, r"(mamba_)?n_?groups", lambda n: min(n, 2))


def _fit_rotary(fields: Fields, before: Fields) -> None:
    """The rotated part of a head stays even, and whatever is listed per frequency is cut to match."""
    width = _first(fields, _HEAD_WIDTH) or _first(fields, _HIDDEN) // max(_first(fields, _HEADS), 1)
    rope = fields.get("rope_parameters") or {}
    positions = _first(before, _POSITIONS)
    for holder in (fields, rope, *(x for x in rope.values() if isinstance(x, dict))) if width else ():
        pairs = max(round(width * (holder.get("partial_rotary_factor") or 1) / 2), 1)
        if holder.get("partial_rotary_factor"):
            # Models round the product down, so it must not fall just short.
            factor = 2 * pairs / width
            holder["partial_rotary_factor"] = factor if int(width * factor) == 2 * pairs else factor + 1e-9
        holder.update(
            {key: holder[key][:pairs] for key in ("short_factor", "long_factor") if holder.get(key)}
        )
        if sections := len(holder.get("mrope_section") or ()):
            holder["mrope_section"] = [(pairs + i) // sections for i in reversed(range(sections))]
        if positions > POSITIONS:
            _change(holder, "original_max_position_embeddings", lambda n: max(n * POSITIONS // positions, 32))


def _shrink_images(fields: Fields, before: Fields) -> None:
    stages = len(fields.get("depths") or ())
    _change(fields, "depths", lambda n: min(n, 2))
    if widest := max(fields.get("hidden_sizes") or [0]):
        _change(fields, "hidden_sizes", lambda n: _aligned(n * min(widest, 128) / widest))
    if stages and isinstance(heads := before.get("num_heads"), list | tuple) and "embed_dim" in fields:
        fields.update(num_heads=heads, embed_dim=4 * heads[0], hidden_size=4 * heads[0] * 2 ** (stages - 1))
        _change(fields, "window_size", lambda n: 2)
    if patch := min(_first(fields, "patch_size"), 4):
        _change(fields, "patch_size|encoder_stride", lambda n: n * patch // _first(before, "patch_size"))
        _change(fields, "image_size", lambda n: min(n, patch * max(4, 2**stages)))


def _shrink_vocabulary(fields: Fields, tokens: dict[int, int]) -> None:
    def inside(token: int) -> int:
        # From the top down, clear of the low ids that stay as they are and of the last row.
        return token if token < VOCABULARY // 2 else tokens.setdefault(token, VOCABULARY - 2 - len(tokens))

    _change(fields, r"vocab_size", lambda n: VOCABULARY)
    _change(fields, r".*vocab.*size.*|.*_vocab", lambda n: min(n, VOCABULARY))
    _change(fields, r".*_token_(ids?|index)", inside)
