"""CPU stand-ins for the GPU kernels. Like them, each keeps apart only what it is told to."""

import contextlib
import functools
import inspect
import sys
from itertools import pairwise
from unittest.mock import patch

import torch
from transformers import modeling_flash_attention_utils

FLASH = "flash_attention_2"
# For each of transformers' functions that a kernel replaces: the argument by which the kernel
# learns of the documents, the axis of time, and the positions of the arguments that have it.
SCANS = {
    "causal_conv1d_fn": ("seq_idx", 2, [0]),
    "mamba2_chunk_scan": ("seq_idx", 1, [0, 1, 3, 4]),
    "torch_chunk_gated_delta_rule": ("cu_seqlens", 1, [0, 1, 2, 3, 4]),
    "chunk_kimi_delta_attention": ("cu_seqlens", 1, [0, 1, 2, 3, 4]),
}


def flash_attn_func(q, k, v, causal, softmax_scale, window_size=(-1, -1), softcap=0):
    k, v = (each.repeat_interleave(q.shape[2] // each.shape[2], 2) for each in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    back = torch.arange(q.shape[1])[:, None] - torch.arange(k.shape[1])
    hidden = ((back < 0) & causal) | ((back > window_size[0]) & (window_size[0] >= 0))
    shares = scores.masked_fill(hidden, -torch.inf).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", shares, v).contiguous()


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, causal, softmax_scale, window_size=(-1, -1), softcap=0
):
    assert cu_seqlens_q.dtype == torch.int32 and cu_seqlens_q[-1] == len(q)
    options = causal, softmax_scale, window_size, softcap
    parts = [slice(*ends) for ends in pairwise(cu_seqlens_q.tolist())]
    return torch.cat(
        [flash_attn_func(q[None, s], k[None, s], v[None, s], *options)[0] for s in parts]
    )


def takes_flash_attention(model):
    config = model.config.get_text_config(decoder=True)
    return any(
        getattr(m, "_supports_flash_attn", 0) and m.config is config for m in model.modules()
    )


@contextlib.contextmanager
def flash_attention(model):
    """As `attn_implementation={"text_config": "flash_attention_2"}` where there are submodels."""
    utils, config = modeling_flash_attention_utils, model.config.get_text_config(decoder=True)
    functions = flash_attn_func, flash_attn_varlen_func, None, utils._pad_input, utils._unpad_input
    with (
        patch.object(utils, "_lazy_imports", lambda *_, **__: functions),
        patch.object(utils, "_loaded_implementation", None),
        patch("transformers.integrations.flash_attention.get_target_dtype", lambda *_: None),
        patch.object(config, "_attn_implementation_internal", FLASH),
    ):
        yield


def by_document(function, told_by, axis, timed):
    @functools.wraps(function)
    def kernel(*args, **options):
        told = {name: options.pop(name, None) for name in ("seq_idx", "cu_seqlens")}[told_by]
        call = inspect.signature(function).bind(*args, **options)
        if told is None:
            return function(*args, **options)
        assert told.dtype == torch.int32 and len(args[0]) == 1
        sizes = (
            told.diff()
            if told_by == "cu_seqlens"
            else told.unique_consecutive(return_counts=True)[1]
        )
        names = [list(call.signature.parameters)[position] for position in timed]
        results = []
        for parts in zip(
            *(call.arguments[n].split(sizes.tolist(), axis) for n in names), strict=True
        ):
            call.arguments.update(zip(names, parts, strict=True))
            results.append(function(*call.args, **call.kwargs))
        if isinstance(results[0], tuple):
            return torch.cat([each[0] for each in results], axis), None
        return torch.cat(results, axis)

    return kernel


@contextlib.contextmanager
def scan_kernels(model):
    with contextlib.ExitStack() as stack:
        for source in {sys.modules[type(each).__module__] for each in model.modules()}:
            for name in SCANS.keys() & vars(source).keys():
                layer = getattr(source, name)
                plain = inspect.unwrap(getattr(layer, "forward", layer))
                stack.enter_context(patch.object(source, name, by_document(plain, *SCANS[name])))
        yield
