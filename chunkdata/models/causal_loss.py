"""A few of transformers' decoders, such as BART's, have a loss of their own from translation.

It does not shift the labels, so they would learn to copy their input. Nor does it divide by
`num_items_in_batch`. A hook gives them the loss of all other models, in calls with `shift_labels`.
"""

import inspect
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module

from chunkdata.models.inspecting import author_of, core_of, unwrapped

# How the names of such classes begin, for code that the compiler traces.
_FAMILIES = (
    *("Bart", "BigBirdPegasus", "Blenderbot", "CpmAnt", "Marian", "MBart", "Musicgen", "Mvp"),
    *("Pegasus", "PLBart", "ProphetNet", "TrOCR", "Whisper", "XLM", "XLNet"),
)
_needs_shifted: "WeakKeyDictionary[Module, bool]" = WeakKeyDictionary()


def mend_loss(model: Module) -> bool:
    """Whether the model has such a loss. It then has the hook, and needs `shift_labels`."""
    compiler: Any = torch.compiler
    if not compiler.is_compiling():
        return _mend(model)
    # The compiler cannot trace a look at the code, and other models must not break its graph.
    may_have = any(type(each).__name__.startswith(_FAMILIES) for each in model.modules())
    return may_have and bool(compiler.disable(_mend)(model))


def _mend(model: Module) -> bool:
    if model not in _needs_shifted:
        bare = unwrapped(model)
        core = core_of(bare)
        _needs_shifted[model] = needs = _has_own_loss(core)
        if needs:
            # PEFT calls its model's `forward`, which runs no hooks.
            called = bare if type(bare).__module__.startswith("peft.") else core
            called.register_forward_hook(_replace_loss, with_kwargs=True)
    return _needs_shifted[model]


def _has_own_loss(core: Module) -> bool:
    author = author_of(core)
    return (
        author.__module__.startswith("transformers.")
        and author.__name__.endswith(("ForCausalLM", "LMHeadModel"))
        and "loss_function" not in inspect.unwrap(vars(author)["forward"]).__code__.co_names
    )


def _replace_loss(module: Module, args: Any, inputs: dict[str, Any], output: Any) -> None:
    from transformers.loss.loss_utils import ForCausalLMLoss

    if "shift_labels" in inputs and isinstance(output, Mapping) and {"loss", "logits"} <= {*output}:
        logits, count = output["logits"], inputs.get("num_items_in_batch")
        loss = ForCausalLMLoss(
            logits, inputs["labels"], logits.shape[-1], count, shift_labels=inputs["shift_labels"]
        )
        output["loss"] = loss  # type: ignore[index]
