"""The form in which a model keeps packed conversations with images apart. None is presumed to."""

import inspect
from collections.abc import Collection
from weakref import WeakKeyDictionary

from torch.nn import Module

from chunkdata.errors import ChunkDataError
from chunkdata.images.processor import Processor
from chunkdata.models.forms import Form
from chunkdata.models.image_forms import grid_maker
from chunkdata.models.inspecting import attention_of, core_of, is_vouched_for, kind_of, unwrapped
from chunkdata.models.isolation import form_for, is_as_swept

_GRID = Form.GRID | Form.AXES
# What each needs beyond its form for text. The tests try them under these kinds of attention.
_CHECKED = {
    **dict.fromkeys(("idefics3", "smolvlm", "llava"), Form.POSITIONS),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl"), _GRID),
    "gemma3": Form.MASKS,
}
_TAKE_MASKS = "eager", "sdpa"
# The others hand their keyword arguments to the vision tower, which takes the bounds for its own.
_KEEP_BOUNDS_FROM_TOWER = "idefics3", "smolvlm"

_UNPACK = "Pass pack=False to the task."

_found: "WeakKeyDictionary[Module, dict[str, Form]]" = WeakKeyDictionary()


def image_form_for(model: Module, width: int, processor: Processor) -> Form:
    """Decided once for each model and kind of attention."""
    forms, attention = _found.setdefault(unwrapped(model), {}), attention_of(core_of(model))
    if attention not in forms:
        forms[attention] = _decide(model, form_for(model, width), attention, processor)
    return forms[attention]


def refuse_blind(model: Module, keys: Collection[str]) -> None:
    """A text model of transformers takes any keyword, and would pass over the pixels."""
    core = core_of(model)
    is_stock = core.forward.__module__.startswith("transformers.")
    if is_stock and inspect.signature(core.forward).parameters.keys().isdisjoint(keys):
        raise ChunkDataError(
            f"This batch has images, and a {type(core).__name__} takes none of {', '.join(keys)}. "
            "Load the processor's own model, with AutoModelForImageTextToText."
        )


def _decide(model: Module, base: Form, attention: str, processor: Processor) -> Form:
    core, flash = core_of(model), "flash" in attention
    kind = kind_of(core)
    if flash and Form.SEQ_IDX not in base and kind not in _KEEP_BOUNDS_FROM_TOWER:
        base = base & ~Form.BOUNDS | Form.ONE_ROW  # whose positions then show the bounds
    if kind in _CHECKED:
        forms = [base | _CHECKED[kind]]
        if Form.MASKS in forms[0] and attention not in _TAKE_MASKS:
            raise ChunkDataError(
                f"A {kind} model needs masks for packed images, which {attention} does not take. "
                f'Load it with attn_implementation="sdpa". Or: {_UNPACK}'
            )
    elif grid_maker(core):
        forms = [base | _GRID]
    else:
        forms = [base] + [base | Form.MASKS] * (attention in _TAKE_MASKS)
    trusted = kind in _CHECKED and (flash or attention in _TAKE_MASKS)
    if is_vouched_for(model) or (trusted and is_as_swept(unwrapped(model))):
        return forms[0]

    # These import FSDP, which is slow.
    from chunkdata.models.image_probe import isolates_images
    from chunkdata.models.probe import NoProbe, first_passing

    bare = unwrapped(model)
    found = first_passing(forms, lambda form: isolates_images(bare, core, form, processor))
    if found is None:
        raise ChunkDataError(
            f"A {kind} model gives a packed conversation with images other logits than it has "
            f"alone, or lets tokens see later ones. {_UNPACK}"
        )
    if not isinstance(found, NoProbe):
        return found
    if trusted:
        return forms[0]
    raise ChunkDataError(
        f"A {kind} model may be wrong for packed conversations with images, and it could not be "
        f"tried: {found}. {_UNPACK} If you know that it is right, set "
        "model.isolates_documents = True."
    )
