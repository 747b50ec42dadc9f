"""A small random model of any transformers type, and inputs that it takes, both found by trying."""

import copy
import functools
import importlib.util
import inspect
import itertools
import math
import re
import sys
from typing import NamedTuple, Optional

import torch
import transformers
from transformers.models.auto import modeling_auto

BATCH, TOKENS = 2, 13
MOST_PARAMETERS = 50e6

_HEADS = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "CAUSAL_LM")
_DEPTH = re.compile(
    r"((num|n)_(\w+_)?(hidden|encoder|decoder|transformer)_layers?|(\w+_)?(num|n)_layers?|(\w+_)?(en|de)coder_layers"
    r"|(resampler_)?depth|layers|num_blocks)$"
)
# The most that a setting may be. These change the shape of no attention layer.
_BULK = {
    r".*(intermediate_(size|dim)\w*|ffn_dim|ffn_hidden_size|feed_?forward.*)": 32,
    r".*(d_ff|mlp_dim|d_inner|n_inner|linear_units)": 32,
    r"(moe_num|num|num_local|n_routed|zero)_experts?(_num)?": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts|experts_per_token": 2,
    r"n_group|topk_group|first_k_dense_replace|num_expert_groups?": 1,
    r"sliding_window(_size)?|attention_chunk_size": 5,
    r"local_attention": 6,
    r"index_topk|indexer_budget": 4,
    r"index_kpool|indexer_compress_ratio": 2,
    r"max_source_positions": 48,
    r"num_frames|frames_per_clip": 4,
    r"num_queries": 8,
    r"encoder_hash_byte_group_vocab": 64,
    r"ngram_vocab_size_base": 64,
}
_WIDTHS = {
    r"(\w+_)?(hidden_(size|dim)|d_model|n_embd|emb(ed|edding)?_(dim|size)|proj(ection)?_(dim|size))|dim|output_dim": 64,
    r"(?!.*(mamba|linear|index))(\w+_)?(key_value|kv)_heads|num_query_groups": 2,
    r"(?!.*(mamba|linear|index))(\w+_)?heads?": 4,
    r"(?!.*(mamba|linear|index))(\w+_)?head_dim|d_kv|dim_head|d_head|kv_channels|\w+_lora_rank": 16,
    r"rotary_dim|qk_(rope|nope)_head_dim": 8,
    r"linear_(key_|value_)?head_dim|mamba_d_state|ssm_state_size": 16,
    r"linear_num_(key_|value_)?heads": 2,
}
_VOCABULARY = 320
_RESNET = dict(model_type="resnet", embedding_size=8, hidden_sizes=[8, 8, 8, 8], depths=[1, 1, 1, 1])
# For settings that a default config leaves out, and its model needs.
_MISSING = {
    r"(num|num_local|n_routed)_experts": 4,
    r"num_experts_per_tok|top_k_experts": 2,
    r"n_shared_experts|n_group|topk_group": 1,
    r"(moe|expert)_intermediate_size": 32,
    r"(indexer_)?head_dim": 16,
    r"indexer_kv_heads": 1,
    r"indexer_(n_heads|compress_ratio)": 2,
    r"indexer_budget": 4,
    r"num_key_value_heads": 4,
    r"attn_layer_indices": [1],
    r"layer_types": ["full_attention"] * 2,
    r"prediction_length|context_length": 8,
    r"pad_token_id|decoder_start_token_id": 0,
    r"vocabulary_map": {"<image>": 3, "<|extra_200|>": 2},
    r"vocab_size": _VOCABULARY,
}
_OWN = {
    "dbrx": dict(
        attn_config=dict(kv_n_heads=2, rope_theta=1e4, clip_qkv=8.0),
        ffn_config=dict(hidden_size=64, ffn_hidden_size=32),
        d_model=64,
        n_heads=4,
    ),
    "recurrent_gemma": dict(block_types=["recurrent", "attention"], lru_width=64, attention_window_size=5),
    "step3p5": dict(sliding_window=5),
    "xmod": dict(default_language="en_XX"),
    "zamba2": dict(num_hidden_layers=2, layers_block_type=["mamba", "hybrid"], hidden_size=64, num_attention_heads=4),
}


class _How(NamedTuple):
    widths: Optional[str] = None
    vocabulary: bool = True
    layers: bool = True
    filled: bool = False
    wide: frozenset = frozenset()  # any size with one of these values follows the hidden size


def model_class(kind):
    """One that generates, if there is one."""
    config = transformers.CONFIG_MAPPING[kind]
    for task in (*(f"MODEL_FOR_{head}" for head in _HEADS), "MODEL"):
        names = getattr(modeling_auto, f"{task}_MAPPING_NAMES", {}).get(kind)
        cls = names and getattr(transformers, names if isinstance(names, str) else names[0], None)
        if cls and cls.config_class is config:
            return cls
    name = config.__module__.replace(".configuration_", ".modeling_")
    module = importlib.util.find_spec(name) and importlib.import_module(name)
    classes = [each for each in vars(module).values() if isinstance(each, type)] if module else []
    return next(
        (
            each
            for each in classes
            if getattr(each, "config_class", None) is config and each.forward is not torch.nn.Module.forward
        ),
        None,
    )


def configs(kind):
    """From the smallest to the one that is nearest the default."""
    config = transformers.CONFIG_MAPPING[kind]
    default = config(**_OWN.get(kind, {})).to_dict()
    wide = _widths_in(default)

    def shrunk(**how):
        return config.from_dict({**_shrunk(copy.deepcopy(default), _How(**how)), **_OWN.get(kind, {})})

    for how in (
        dict(widths="narrow"),
        dict(widths="narrow", filled=True, wide=wide),
        dict(widths="one head"),
        dict(),
        dict(widths="narrow", layers=False, wide=wide),
        dict(widths="narrow", vocabulary=False),
        dict(vocabulary=False, filled=True),
    ):
        yield functools.partial(shrunk, **how)
    yield config


def build(cls, config, attention):
    return cls._from_config(copy.deepcopy(config), attn_implementation=attention).float().eval()


def randomised(cls, config):
    """With eager attention. The usual weights leave attention nearly uniform, or behind a gate that is shut."""
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in build(cls, config, "eager").parameters())
    if count > MOST_PARAMETERS:
        raise MemoryError(f"{count} parameters")
    torch.manual_seed(0)
    model = build(cls, config, "eager")
    with torch.no_grad():
        for parameter in model.parameters():
            if not parameter.is_floating_point() or not parameter.numel():
                continue
            if parameter.squeeze().dim() > 1:
                parameter.normal_(0, min(0.2, parameter[0].numel() ** -0.5 if parameter.dim() != 3 else 0.1))
            else:
                parameter.nan_to_num_(0, 0, 0).clamp_(-10, 10).masked_fill_(parameter.abs() < 1e-3, 0.1)
                parameter.mul_(0.75 + 0.5 * torch.rand_like(parameter))
    return model


def _widths_in(settings):
    own = {value for name, value in settings.items() if name in ("hidden_size", "d_model") and type(value) is int}
    return frozenset(own.union(*(_widths_in(value) for value in settings.values() if isinstance(value, dict))))


def _shrunk(settings, how):
    before, widths, vocabulary = dict(settings), how.widths, how.vocabulary
    if how.layers:
        _fewer_layers(settings)
    for name, value in settings.items():
        if isinstance(value, dict) and value.get("model_type") == "timm_backbone":  # which needs one more package
            stages = [f"stage{n}" for n in value.get("out_indices") or [4]]
            settings[name] = dict(_RESNET, out_features=stages)
        elif isinstance(value, dict):
            settings[name] = _shrunk(value, how)
        elif value is None and how.filled:
            settings[name] = next((given for rule, given in _MISSING.items() if re.fullmatch(rule, name)), None)
        elif isinstance(name, str):
            rules = {**_BULK, **(_WIDTHS if widths == "narrow" else {})}
            if vocabulary:
                rules[r"(?!ngram)(\w+_)?vocab_size(_per_layer_input)?"] = _VOCABULARY
            most = min((most for rule, most in rules.items() if re.fullmatch(rule, name)), default=None)
            if type(value) is int and most is not None:
                settings[name] = min(value, most)
            elif type(value) is int and value in how.wide and re.search("(?<!image_)(dim|size|channels)$", name):
                settings[name] = min(value, 64)
            elif vocabulary and re.search(r"token_(id|index)$|_idx$", name):
                settings[name] = _token(value)
    if (
        how.filled
        and (kinds := settings.get("layer_types"))
        and not any(re.match("(full_)?att|slid|hyb", x) for x in kinds)
    ):
        kinds[-1] = "full_attention"
    if widths == "narrow":
        _same_proportions(before, settings)
    elif widths == "one head" and _integers(settings, "hidden_size", "num_attention_heads"):
        settings["hidden_size"] = 2 * settings["hidden_size"] // settings["num_attention_heads"]
        settings.update({name: 2 for name in ("num_attention_heads", "num_key_value_heads") if name in settings})
    if _integers(settings, "image_size", "patch_size") and widths == "narrow":
        settings["image_size"] = min(settings["image_size"], max(4 * settings["patch_size"], 64))
    elif _integers(settings, "image_size") and "patch_size" not in settings:
        settings["image_size"] = min(settings["image_size"], 64)
    if "depth_coefficient" in settings:
        settings["depth_coefficient"] = 0.2
    return settings


def _token(value):
    if isinstance(value, list):
        return [_token(each) for each in value]
    return 256 + value % 64 if type(value) is int and value >= _VOCABULARY else value


def _integers(settings, *names):
    return all(type(settings.get(name)) is int for name in names)


def _fewer_layers(settings):
    """It keeps a layer of each kind."""
    before = dict(settings)
    for name, depth in before.items():
        if name == "depths" and isinstance(depth, list) and all(type(each) is int for each in depth):
            settings[name] = [min(each, 2) for each in depth]
        if type(depth) is not int or depth <= 2 or not _DEPTH.match(str(name)):
            continue
        lists = [key for key, value in before.items() if isinstance(value, list) and len(value) == depth]
        lists = [key for key in lists if depth > 5 or re.search("layer|types|pattern|ratios", key)]
        kinds = [repr([before[key][n] for key in lists]) for n in range(depth)]
        kept = sorted({kinds.index(kind) for kind in kinds})[:4]
        kept = kept if len(kept) > 1 else [0, 1]
        settings.update({name: len(kept)}, **{key: [before[key][n] for n in kept] for key in lists})
        if isinstance(own := before.get("per_layer_config"), dict):
            settings["per_layer_config"] = {kept.index(int(n)): each for n, each in own.items() if int(n) in kept}
        for key, value in before.items():
            if key not in lists and isinstance(value, list) and re.search("layers?(_ind|_id|$)|_indexes|^out_ind", key):
                inside = [n if type(n) is not int or n < len(kept) else len(kept) - 1 for n in value]
                settings[key] = inside if "feature" in key or "intermediate" in key else sorted(set(inside), key=str)
        if "out_features" in settings:
            settings.update(out_features=None, out_indices=None)
            settings.pop("stage_names", None)
    if settings.get("num_kv_shared_layers"):
        settings["num_kv_shared_layers"] = 0


def _same_proportions(before, settings):
    """Settings that must agree with the narrowed ones."""
    if _integers(before, "num_key_value_heads") and before.get("num_attention_heads") == before["num_key_value_heads"]:
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    if _integers(settings, "qk_rope_head_dim", "head_dim") and before["head_dim"] == before["qk_rope_head_dim"]:
        settings["head_dim"] = settings["qk_rope_head_dim"]
    if _integers(settings, "upsample_groups", "hidden_size"):
        settings["upsample_groups"] = settings["hidden_size"]
    if _integers(settings, "mamba_n_heads", "mamba_d_head", "mamba_expand", "hidden_size"):
        inner = settings["mamba_expand"] * settings["hidden_size"]
        settings.update(
            mamba_n_heads=4, mamba_d_head=inner // 4, **{"mamba_d_ssm": inner} if "mamba_d_ssm" in before else {}
        )
    for rope in (settings.get("rope_parameters"), settings.get("rope_scaling")):
        if isinstance(rope, dict) and (rope.get("mrope_section") or "mrope" in str(rope) or _has_sections(settings)):
            pairs = int(8 * rope.get("partial_rotary_factor", 1))
            rope["mrope_section"] = [pairs // 3 + (n < pairs % 3) for n in range(3)]


def _has_sections(settings):
    """Some have sections that their config does not list."""
    return re.match("(glm(4v|_image|_ocr)|qwen2.*(vl|omni)).*text", settings.get("model_type", ""))


def inputs(model):
    """Guesses at the arguments of `forward`, those that reach the most of the model first."""
    names = list(inspect.signature(model.forward).parameters)
    config = model.config
    ids = {name: tokens(BATCH, length) for name, length in _ID_LENGTHS.items() if name in names}
    end = _setting(config, "eos_token_id", default=_setting(config.get_text_config(), "eos_token_id"))
    for each in ids.values():  # some models pool at the largest id or the end token, which must not be padding
        each[:, -1] = end if type(end) is int and 24 < end < _setting(config, "vocab_size", default=0) else 24
    media = [name for name in names if name in _MEDIA and (name == names[0] or name not in _ONLY_FIRST)]
    shapes = [(name, each) for name in media for each in _MEDIA[name](config, names)]
    crossed = {}
    if "cross_attention_states" in names:
        crossed["cross_attention_states"] = _normal(BATCH, 7, _setting(config.get_text_config(), "hidden_size"))
    elif "encoder_hidden_states" in names and getattr(config, "is_decoder", False):
        crossed["encoder_hidden_states"] = _normal(BATCH, 7, _setting(config, "hidden_size", "d_model"))
    for (name, (shape, more)), text in itertools.product(shapes, (ids, {}) if ids else ({},)):
        yield {name: _normal(*shape), **more, **text}
    if "query_embeds" in names:
        states = _normal(BATCH, 7, _setting(config, "encoder_hidden_size"))
        yield {"query_embeds": _normal(BATCH, 5, _setting(config, "hidden_size")), "encoder_hidden_states": states}
    if ids:
        if "image_attention_mask" in names:
            images = _normal(BATCH, 1, 3, *_pair(_setting(config, "image_size")))
            yield {**ids, "pixel_values": images, "image_attention_mask": torch.ones(BATCH, TOKENS, 1).long()}
        if crossed:
            yield {**ids, **crossed}
        yield ids
        if "bbox" in names:
            yield {**ids, "bbox": torch.zeros(BATCH, TOKENS, 4, dtype=torch.long)}
        if books := _setting(config, "num_codebooks"):
            yield {name: value.repeat(books, 1) for name, value in ids.items()}
            yield {name: value[..., None].repeat(1, 1, books) for name, value in ids.items()}
    if "inputs_embeds" in names and (width := _setting(config, "hidden_size", "d_model")):
        yield {"inputs_embeds": _normal(BATCH, TOKENS, width)}


def tokens(*shape):
    return torch.randint(4, 24, shape, generator=torch.Generator().manual_seed(1))


def _normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(2))


def _setting(config, *names, default=None):
    """The first of these that the config, or else one inside it, has."""
    settings = config.to_dict()
    inside = sorted((key for key in settings if isinstance(settings[key], dict)), key=lambda key: "text" in key)
    for each, name in itertools.product([settings, *(settings[key] for key in inside)], names):
        if value := each.get(name):
            return value
    return default


def _pair(size):
    size = (size["height"], size["width"]) if isinstance(size, dict) else size
    return (size, size) if isinstance(size, int) else tuple(size)[-2:]


def _images(config, names):
    channels = _setting(config, "num_channels", "in_channels", default=3)
    patch, frames = (
        _pair(_setting(config, "patch_size", default=16)),
        _setting(config, "temporal_patch_size", default=1),
    )
    size, depth = (
        _pair(_setting(config, "image_size", "crop_size", "img_size", default=64)),
        channels * math.prod(patch),
    )
    grids = torch.tensor([[1, 4, 4], [1, 12, 8]])
    if grid := next((name for name in ("grid_thw", "image_grid_thw") if name in names), None):
        more = {grid: grids, **({"merge_sizes": torch.tensor([2, 2])} if "merge_sizes" in names else {})}
        for shape in ((112, frames * depth), (112, depth), (112, channels, *patch), (1, 112, channels, *patch)):
            yield shape, more
    if "target_sizes" in names:
        yield (1, channels, patch[0], 112 * patch[1]), {"target_sizes": grids[:, 1:].int()}
    real = torch.arange(16) < torch.tensor([[16], [8]])
    if "spatial_shapes" in names:
        mask = "pixel_attention_mask" if "pixel_attention_mask" in names else "attention_mask"
        yield (BATCH, 16, depth), {"spatial_shapes": torch.tensor([[4, 4], [2, 4]]), mask: real.int()}
    if "pixel_position_ids" in names:
        places = torch.cartesian_prod(torch.arange(6), torch.arange(6))
        yield (BATCH, 36, depth), {"pixel_position_ids": places.repeat(BATCH, 1, 1)}
    if "aspect_ratio_ids" in names:
        tiles = _setting(config, "max_num_tiles", default=4)
        more = {"aspect_ratio_ids": torch.ones(1, 1).long(), "aspect_ratio_mask": torch.ones(1, 1, tiles).long()}
        yield (1, 1, tiles, channels, *size), more
    if "image_sizes" in names:
        yield (BATCH, channels, *size), {"image_sizes": torch.tensor([size, (size[0] // 2, size[1])])}
    length = _setting(config, "num_frames", "frames_per_clip", default=2)
    for shape in ((BATCH, channels, *size), (BATCH, channels, 128, 128), (1, length, channels, *size)):
        if math.prod(shape) < 3.2e6:
            yield shape, {}


def _spectrograms(config, names):
    bins = _setting(config, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "input_dim")
    bins = bins or _setting(config, "input_feat_size", "input_size", "feature_size", default=80)
    if "feature_lens" in names:
        yield (bins, 300), {"feature_lens": torch.tensor([100, 200])}
    if positions := _setting(config, "max_source_positions"):
        yield (1, bins, 2 * positions), {}
    for mask in [name for name in names if re.match(r"(input_features|audio_mel)_mask", name)]:
        yield (BATCH, 96, 7 * bins), {mask: torch.ones(BATCH, 96, dtype=torch.bool)}
        if positions:
            yield (1, bins, 2 * positions), {mask: torch.ones(1, 2 * positions, dtype=torch.bool)}
        yield (BATCH, 200, bins), {mask: torch.ones(BATCH, 200, dtype=torch.bool)}
        yield (BATCH, bins, 200), {mask: torch.ones(BATCH, 200, dtype=torch.bool)}
    yield from (((BATCH, 96, bins), {}), ((BATCH, bins, 96), {}), ((BATCH, 1, 96, bins), {}))
    yield from (((BATCH, 96, 4 * bins), {}), ((BATCH, 96, 128), {}))


def _sounds(config, names):
    yield from (((BATCH, 7680), {}), ((BATCH, 1, 7680), {}))
    if bins := _setting(config, "num_mel_bins"):
        yield (BATCH, _setting(config, "max_length", default=96), bins), {}


def _series(config, names):
    length = _setting(config, "context_length", default=64)
    yield (BATCH, length, _setting(config, "num_input_channels", default=1)), {}
    yield (BATCH, length), {"freq": torch.zeros(BATCH, dtype=torch.long)} if "freq" in names else {}


def _states(config, names):
    if any("grid" in name for name in names):
        yield from _images(config, names)
    yield (BATCH, TOKENS, _setting(config, "hidden_size", "d_model", default=64)), {}


_ID_LENGTHS = {"input_ids": TOKENS, "decoder_input_ids": 9}
_MEDIA = {
    "pixel_values": _images,
    "pixel_values_videos": _images,
    "input_features": _spectrograms,
    "input_values": _sounds,
    "past_values": _series,
    "hidden_states": _states,
}
_ONLY_FIRST = {"pixel_values_videos", "hidden_states"}


def modules_of(model):
    """The Python modules that define its layers."""
    return {sys.modules[type(layer).__module__] for layer in model.modules()}
