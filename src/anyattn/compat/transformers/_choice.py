"""Which attention a model gets when it names anyattn, or none.

No flag of a model says whether it takes a registered attention, so like transformers this reads the model's source.
"""

from __future__ import annotations

import inspect
import os
import re
import sys
from functools import lru_cache
from typing import Any, NamedTuple

NAME = "anyattn"
FLASH_NAME = "flash_anyattn"  # programs take paths for packed input only if they find "flash" in the name
PAGED_NAME = f"paged|{FLASH_NAME}"  # continuous batching asks for it in transformers 5.17
NAMES = (NAME, FLASH_NAME, PAGED_NAME)
REPLACED = "_attention_before_anyattn"  # of a config that named none: transformers' own choice

_ARGUMENTS = r"\((?:[^()]|\([^()]*\))*?"


class Obstacle(NamedTuple):
    reason: str  # empty if the model has no attention, and so nothing is left to others
    fatal: bool = False  # the model would fail under our name


def replaced_attention(config: Any) -> str | None:
    return getattr(config, REPLACED, None)


def obstacle(cls: type, config: Any, named: bool) -> Obstacle | None:
    """Why a model is better left with transformers' own choice."""
    if (found := _in_source(cls)) is not None:
        return found
    if named:
        return None
    source = _source(cls)
    if "ALL_ATTENTION_FUNCTIONS" not in source and not (source and getattr(config, "sub_configs", None)):
        return Obstacle("")
    if re.search(r"_update_causal_mask|_prepare_4d_(causal_)?attention_mask_for_sdpa", source):
        return Obstacle("it builds dense masks for any attention but sdpa")
    if modules_with_indices(cls):
        return Obstacle("its sparse attention copies the keys for each head, which makes our kernels slow")
    if getattr(config, "output_attentions", False):
        return Obstacle("its config asks for the attention weights")
    if os.environ.get("PARALLELISM_CONFIG_CP_SIZE", "1") != "1":
        return Obstacle("accelerate's context parallelism needs sdpa")
    return None


def name_for(cls: type, config: Any, requested: str | None) -> str:
    """A vision or audio tower attends to all its images in one call only under the name with "flash" in it."""
    if not (getattr(cls, "_supports_flash_attn", False) or getattr(cls, "_supports_flash_attn_2", False)):
        return NAME
    if re.search(r"_mask_function=None\s+if is_flash", _source(cls)):  # it would leave a part out of its mask
        return NAME
    if requested is not None and requested != NAME:
        return requested
    is_tower = re.search("Vision|Audio", type(config).__name__) and not getattr(config, "sub_configs", None)
    return FLASH_NAME if is_tower and "cu_seq_lens_q=cu_seqlens" in _source(cls) else NAME


@lru_cache(maxsize=256)
def hides_positions(cls: Any) -> bool:
    """Whether a served model takes `position_ids` and further keywords, and makes its mask without the positions."""
    if _in_source(cls) is not None:
        return False
    parameters = inspect.signature(cls.forward).parameters
    if "position_ids" not in parameters or not any(x.kind is x.VAR_KEYWORD for x in parameters.values()):
        return False
    source = _text(cls.forward)
    told = re.search(rf'_masks?{_ARGUMENTS}position_ids=position_ids|"position_ids": position_ids', source)
    return re.search(r"\w_masks?\(", source) is not None and (not told or "position_ids = None" in source)


@lru_cache(maxsize=256)
def modules_with_indices(cls: type) -> tuple[Any, ...]:
    """Those of a model in which a layer passes `indices` to its attention."""
    return tuple(x for x in _modules(cls) if re.search(rf"attention_interface{_ARGUMENTS}\bindices=", _text(x)))


@lru_cache(maxsize=256)
def _in_source(cls: type) -> Obstacle | None:
    source = _source(cls)
    if re.search(r"\b(?!ALL_)\w+\[[^\]]*attn_implementation\s*\]", source):
        return Obstacle("it keeps its own table of attention classes", fatal=True)
    if re.search(rf"attention_interface{_ARGUMENTS}block_indices=", source):
        return Obstacle("its sparse attention passes block_indices", fatal=True)
    if "ALL_ATTENTION_FUNCTIONS" not in source and re.search(r"^class \w*Attention\w*\(", source, re.MULTILINE):
        return Obstacle("its layers compute attention by themselves")
    return None


def _source(cls: type) -> str:
    return "\n".join(map(_text, _modules(cls)))


def _modules(cls: type) -> list[Any]:
    """Those that define the class and those of its bases that are models."""
    names = dict.fromkeys(base.__module__ for base in cls.__mro__ if hasattr(base, "base_model_prefix"))
    return [sys.modules.get(name) for name in names if name != "transformers.modeling_utils"]


def _text(definition: Any) -> str:
    try:
        return inspect.getsource(definition)
    except (OSError, TypeError):  # typed into a notebook or a shell
        return ""
