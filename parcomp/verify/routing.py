"""Makes a mixture of experts comparable in bf16, where rounding can send a token to another expert."""

import copy
import re
from collections.abc import Iterator
from typing import Any

from parcomp.trace.huggingface import is_config

# For each choice that a router makes: the names of how many it picks, and of how many there are.
PICKED_EXPERTS = r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts"
EXPERTS = r"(moe_)?(num|n)_(local_|routed_)?experts"
PICKED_GROUPS, GROUPS = r"topk_group", r"n_group|num_expert_group"


def use_every_expert(config: Any) -> tuple[Any, list[str]]:
    """A copy of the config whose routers have no choice, and the changes that it took."""
    config = copy.deepcopy(config)
    return config, list(_widen(vars(config)))


def _widen(fields: dict[str, Any]) -> Iterator[str]:
    numbers = {name: value for name, value in fields.items() if type(value) is int}
    for picked, offered in ((PICKED_EXPERTS, EXPERTS), (PICKED_GROUPS, GROUPS)):
        count = next((n for name, n in numbers.items() if re.fullmatch(offered, name)), 0)
        for name, n in numbers.items():
            if re.fullmatch(picked, name) and 0 < n < count:
                fields[name] = count
                yield f"{name} {n} -> {count}"
    for part in filter(is_config, fields.values()):
        yield from _widen(vars(part))
