"""A small model of any class of transformers, with weights under which a leak shows."""

import copy
import itertools
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY, MOST_PARAMETERS = 256, 120e6
HEADS = r"(\w*_)?(n_?|num_\w*|attention_)heads?|num_query_groups"
WIDTHS = ("hidden_size", "d_model", "n_embd", "embed_dim", "emb_dim", "word_embed_proj_dim")
DEPTHS = r"depth|layers|n_layers?|num_(hidden_)?layers|num_blocks|(num_)?(en|de)coder_layers"
# The first pattern that matches a setting gives its upper limit. The size of a head stays.
LIMITS = {
    r"\w*vocab\w*|num_embeddings": VOCABULARY,
    r"mamba_n_heads|mamba_num_heads|n_mamba_heads": 2,
    HEADS: 2,
    r"n_groups?|o_groups|mamba_n_groups|num_expert_group|topk_group": 1,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r"\w*num_\w*experts|n_routed_experts|zero_expert_num": 4,
    r"\w*(intermediate_size\w*|ffn_dim|ffn_hidden_size|_lora_rank|_lowrank|expert_dim)": 32,
    r"d_?ff|dim_ff|d_inner|feed_forward_size|moe_hidden_size|hidden_size_per_layer_input": 32,
    r"\w*(d_state|state_size)": 8,
    r"base_channels|codebook_dim": 64,
    # Documents must outgrow these, or whole paths of a model would not run.
    r"(sliding_|attention_|keep_)?window(_size)?|\w*chunk_size|local_attention_window_len": 8,
    r"index_topk|indexer_budget": 8,
    r"index_kpool|index_compression|index_num_\w+_tokens|index_topk_blocks": 2,
    r"index_pool_size|index_block_size": 8,
    r"max_position_embeddings|n_positions|max_seq_len": 4096,
    r"first_k_dense_replace|num_dense_layers|moe_layer_start_index": 1,
}
# For settings that have no default.
UNSET = {
    "head_dim": 128,
    "sliding_window": 8,
    **dict.fromkeys(["num_key_value_heads", "num_experts_per_tok", "n_shared_experts"], 2),
    **dict.fromkeys(["n_routed_experts", "num_experts"], 4),
}
_CONV = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "full_attn_idxs": [1]}
# What the rules above cannot know, for text models and for what is around them.
SPECIAL = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32, "hidden_size": 256},
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "dory": {
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
        "num_hidden_layers": 3,
        "layer_types": None,
    },
    "gemma3n_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "intermediate_size": 32,
        "activation_sparsity_pattern": [0.95, 0.0] * 2,
    },
    "glm4v_moe_text": {"head_dim": 128},
    "glm4v_text": {"hidden_size": 128},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [22, 22, 20],
            }
        }
    },
    "hunyuan_vl_text": {
        "head_dim": 128,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [16] * 4},
    },
    "kolibri1_1": {"num_key_value_heads": 1, "index_num_heads": 1},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 8,
        "indexer_compress_ratio": 4,
    },
    "lfm2": _CONV,
    "lfm2_moe": _CONV,
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "indexed_attention"]},
    "reformer": {"hidden_size": 256},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 512, "attention_head_dim": 256, "mamba_dt_rank": 8},
    "zamba2": {"mamba_headdim": 160, "attention_hidden_size": 320},
}
AROUND = {
    "chameleon": {"vocabulary_map": {"<image>": 255}},
    "emu3": {"vocabulary_map": {"<image>": 255, "<|extra_200|>": 254}},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "4/8"},
}


def classes():
    """The model type of each causal and image-text class, by the class's name."""
    pairs = [
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.items(),
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items(),
    ]
    return dict(sorted((name, kind) for kind, name in pairs))


def shrink(settings, keep_depth, part="text"):
    small = dict(settings)
    for name, value in settings.items():
        limit = next((most for names, most in LIMITS.items() if re.fullmatch(names, name)), None)
        if isinstance(value, dict) and "model_type" in value:
            small[name] = shrink(value, keep_depth, "text" if name == "text_config" else "towers")
        elif type(value) is int and re.search(r"token_(id|index)$", name) and value >= VOCABULARY:
            small[name] = VOCABULARY - 1 - value % 31
        elif type(value) is int and limit:
            small[name] = min(value, limit)
        elif isinstance(value, list) and limit and all(type(each) is int for each in value):
            small[name] = [min(each, limit) for each in value]
    names = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads")
    heads = next((settings[name] for name in (*names, "attention_heads") if name in settings), 0)
    for name in WIDTHS:
        if type(heads) is int and heads > 2 and type(settings.get(name)) is int:
            small[name] = 2 * min(settings[name] // heads // 8 * 8 or 8, 128)
    if "mamba_d_head" in small:
        small["mamba_d_head"] = "auto"
    if "hidden_size" in small and not heads:
        small["hidden_size"] = 64
    return small if keep_depth in (part, "all") else cut_layers(small)


def cut_layers(settings):
    """Keeps the first layers, as many as it takes to have one of each kind."""
    for name, depth in settings.copy().items():
        if type(depth) is int and re.fullmatch(DEPTHS, name):
            lists = {
                key: value
                for key, value in settings.items()
                if isinstance(value, list) and len(value) == depth
            }
            named = [each for each in lists.values() if all(isinstance(n, str) for n in each)]
            kept = max([min(depth, 2), *(each.index(n) + 1 for each in named for n in each)])
            settings |= {name: kept} | {key: value[:kept] for key, value in lists.items()}
    return settings


def tiny_config(name, keep_depth, fill, changes):
    config_class = getattr(transformers, name).config_class
    whole = config_class().to_dict()
    settings = shrink(whole, keep_depth)
    text = settings.get("text_config") or settings
    for part in settings.values():
        for width in ("out_hidden_size", "text_hidden_size"):
            if isinstance(part, dict) and width in part:
                part[width] = text["hidden_size"]
    text |= {"is_decoder": True} if "is_decoder" in text else {}
    text |= {key: value for key, value in UNSET.items() if fill and text.get(key, 0) is None}
    text |= SPECIAL.get(text["model_type"], {}) | changes
    settings |= AROUND.get(settings["model_type"], {})
    return config_class.from_dict(copy.deepcopy(settings))


def tiny_model(name, attention="eager", **changes):
    """`changes` go to the text model's settings."""
    errors = []
    # Some settings name layers by their numbers, and some defaults are not usable.
    for fill, keep_depth in itertools.product([False, True], ["none", "text", "towers", "all"]):
        try:
            return _build(name, attention, tiny_config(name, keep_depth, fill, changes))
        except Exception as error:
            errors.append(repr(error)[-120:])
    raise ValueError(*dict.fromkeys(errors))


def _build(name, attention, config):
    def build():
        model_class = getattr(transformers, name)
        return model_class._from_config(config, attn_implementation=attention, dtype=torch.float32)

    with torch.device("meta"):
        size = sum(each.numel() for each in build().parameters())
    if size > MOST_PARAMETERS:
        raise MemoryError(f"{size:,} parameters")
    torch.manual_seed(0)
    model = build().eval()
    with torch.no_grad():
        # Gates and projections that start at zero would hide their layers.
        for each in model.parameters():
            if each.is_floating_point():
                each.nan_to_num_().clamp_(-10, 10)
                each += torch.randn_like(each) * (
                    each[0].numel() ** -0.5 if each.ndim == 2 else 0.05
                )
        model(input_ids=torch.arange(10, 30)[None], use_cache=False).logits.sum()
    return model
