"""The batch, and its way into a model."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from chunkdata.errors import ChunkDataError

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_MODEL_INPUTS = ("input_ids", "labels", "position_ids", "attention_mask", "num_items_in_batch")
# These carry state along the row, or ignore position_ids.
_LEAKING_MODELS = frozenset({
    "bamba", "bloom", "falcon_h1", "falcon_mamba", "jamba", "lfm2", "lfm2_moe", "mamba", "mamba2",
    "mpt", "nemotron_h", "qwen3_5", "qwen3_5_moe", "qwen3_next", "recurrent_gemma", "rwkv", "xlstm",
    "zamba", "zamba2",
})  # fmt: skip
_LEAKING_LAYERS = frozenset({"linear_attention", "mamba", "conv", "hybrid"})
# The first release that was checked. Earlier ones may let packed documents see each other.
_LEAST_TRANSFORMERS = 5, 27
_UNPACK = "Pass pack=False to the task, or isolate_documents=False to Pretrain to accept that."


class Batch(dict[str, torch.Tensor]):
    """A dict of tensors. Attributes hold what is not needed for training, such as `origins`."""

    # For each row, where each of its documents came from. Needs `track_origins=True`.
    origins: list[list[Any]] | None = None

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        mapped = type(self)({name: function(tensor) for name, tensor in self.items()})
        mapped.__dict__.update(self.__dict__)
        return mapped

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Batch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        return self.map(torch.Tensor.pin_memory)

    def for_model(self, model: torch.nn.Module) -> dict[str, Any]:
        """Keyword arguments for a transformers model, wrapped or not, that keep documents apart."""
        config = _config_of(model)
        inputs: dict[str, Any] = {name: self[name] for name in _MODEL_INPUTS if name in self}
        if "labels" not in self:
            inputs.pop("num_items_in_batch", None)
        if "attention_mask" in self:
            # Some attention kernels fail on a filler row with nothing to attend to.
            mask = self["attention_mask"]
            inputs["attention_mask"] = mask | ~mask.any(1, keepdim=True)
        else:
            _refuse_leaks(config)
            _refuse_old_transformers(config)
            if "flash" in str(getattr(config, "_attn_implementation", "")):
                inputs |= self.varlen_arguments()
        device = next(model.parameters(), self["input_ids"]).device
        for name, value in inputs.items():
            if isinstance(value, torch.Tensor) and device.type != "meta":
                inputs[name] = value.to(device, non_blocking=device.type == "cuda")
        # With a cache, transformers no longer looks for packed documents.
        return inputs | {"use_cache": False}

    def varlen_arguments(self) -> dict[str, Any]:
        """Segment bounds over the flattened batch, named as transformers names them."""
        positions = self["position_ids"].flatten()
        starts = (positions == 0).nonzero().flatten()
        bounds = torch.cat([starts, starts.new_tensor([len(positions)])]).to(torch.int32)
        longest = int(bounds.diff().max())
        return {
            "cu_seq_lens_q": bounds,
            "cu_seq_lens_k": bounds,
            "max_length_q": longest,
            "max_length_k": longest,
        }

    def additive_mask(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """`[batch, 1, length, length]`: 0 where a query may see a key, else the lowest value."""
        segments = self["segment_ids"]
        visible = (segments[:, :, None] == segments[:, None, :]).tril()
        mask = torch.zeros(visible.shape, dtype=dtype, device=segments.device)
        return mask.masked_fill_(~visible, torch.finfo(dtype).min)[:, None]

    def flex_mask(self) -> "BlockMask":
        """The same mask for `flex_attention`."""
        from torch.nn.attention.flex_attention import create_block_mask

        segments = self["segment_ids"]

        def visible(row: Any, head: Any, query: Any, key: Any) -> Any:
            return (query >= key) & (segments[row, query] == segments[row, key])

        rows, length = segments.shape
        return create_block_mask(visible, rows, None, length, length, device=segments.device)


def _config_of(model: torch.nn.Module) -> Any:
    # DDP, FSDP, torch.compile and PEFT all keep the model among their submodules.
    configs = (getattr(module, "config", None) for module in model.modules())
    return next((config for config in configs if hasattr(config, "model_type")), None)


def _refuse_old_transformers(config: Any) -> None:
    transformers: Any = sys.modules.get("transformers")
    if transformers is None or not isinstance(config, transformers.PretrainedConfig):
        return
    if tuple(map(int, transformers.__version__.split(".")[:2])) < _LEAST_TRANSFORMERS:
        raise ChunkDataError(
            f"transformers {transformers.__version__} may let packed documents see each other. "
            f"Upgrade it to {'.'.join(map(str, _LEAST_TRANSFORMERS))}, or do not pack. {_UNPACK}"
        )


def _refuse_leaks(config: Any) -> None:
    config = getattr(config, "text_config", None) or config
    kind = getattr(config, "model_type", "").removesuffix("_text")
    layers = getattr(config, "layer_types", None) or ()
    if kind in _LEAKING_MODELS or _LEAKING_LAYERS.intersection(layers):
        raise ChunkDataError(
            f"A {kind} model lets packed documents see each other, whatever the batch says. "
            + _UNPACK
        )
