"""Importing this lets torchtitan 0.4, which wants torch 2.15 and GPUs, train on our torch's CPU.

Nothing here touches its data, its loop, its loss or its checkpoints.
"""

from collections import Counter
from types import SimpleNamespace

import torch
from torch.distributed import fsdp, pipelining

# Names of torch 2.15, which only pipelines and timeouts use.
pipelining.analyze_pipeline_activation_liveness = pipelining.PipelineStageInfo = None
torch.distributed.set_timeout = lambda *args: None


class Device:
    """Answers what torchtitan asks of `torch.cuda`."""

    def __getattr__(self, name):
        answers = {
            "get_device_name": "cpu",
            "current_device": 0,
            "get_device_properties": SimpleNamespace(total_memory=1 << 34),
            "memory_stats": Counter(),
        }
        return lambda *args, **options: answers.get(name)


def attend(query, key, value, bounds, *others, scale=None, **options):
    """`varlen_attn` has no CPU kernel. Tensors are [tokens, heads, width]."""
    parts = (each.transpose(0, 1).split(bounds.diff().tolist(), 1) for each in (query, key, value))
    each_alone = [
        torch.nn.functional.scaled_dot_product_attention(
            *part, is_causal=True, scale=scale, enable_gqa=True
        )
        for part in zip(*parts, strict=True)
    ]
    return torch.cat(each_alone, 1).transpose(0, 1)


def shard(module, *, mesh, dp_mesh_dims=None, **options):
    own = mesh[dp_mesh_dims.shard] if dp_mesh_dims else mesh
    return fsdp.fully_shard(module, mesh=own, **options)


def precision(param_dtype_override_fn=None, **options):
    return fsdp.MixedPrecisionPolicy(**options)


def divide_gradients(module, factor, stock=fsdp.FSDPModule.set_gradient_divide_factor):
    stock(module, factor)
    module.set_force_sum_reduction_for_comms(True)  # gloo can only sum.


def patch():
    from torchtitan.tools import utils

    utils.device_type, utils.device_module = "cpu", Device()
    utils.get_local_device = lambda *args, **options: torch.device("cpu")

    from torchtitan.distributed import fsdp as sharding
    from torchtitan.models.common.attention import attention

    attention.varlen_attn = attend
    sharding.fully_shard, sharding.MixedPrecisionPolicy = shard, precision
    fsdp.FSDPModule.set_gradient_divide_factor = divide_gradients


patch()
