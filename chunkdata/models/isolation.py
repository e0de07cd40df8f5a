"""The form in which a model keeps packed documents apart. None is presumed to.

What the sweep found for a class of transformers stands in `swept.py`. Any other model is probed,
as is a swept one that holds something which the sweep did not see.
"""

import sys
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module

from chunkdata.errors import ChunkDataError, release_of
from chunkdata.models import swept
from chunkdata.models.forms import Form
from chunkdata.models.inspecting import (
    WRAPPERS,
    attention_of,
    author_of,
    config_of,
    core_of,
    is_vouched_for,
    kind_of,
    text_config_of,
    unwrapped,
)

# The first release that was checked. Earlier ones may let packed documents see each other.
_LEAST_TRANSFORMERS = 5, 6
# The sweep's word on these holds in each release since then. That on others, such as gpt_oss, does
# not, so under a release before the swept one only a probe can clear them.
_CHECKED_SINCE_LEAST = (
    "deepseek_v3 gemma2 gemma3_text glm4_moe granite llama mistral mixtral olmo2 olmo3 phi3 qwen2 "
    "qwen2_moe qwen3 qwen3_moe smollm3"
)
_STOCK = "transformers.", "peft.", *WRAPPERS
_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "mlp", "moe"}
_RECURRENT_LAYERS = {"linear_attention", "mamba", "conv", "hybrid", "hybrid_sliding"}
# Settings that change what some model lets through. The sweep fails if one is missing.
_SWITCHES = {"is_causal": False, "is_decoder": False, "use_bidirectional_attention": True}
_VERDICTS = {name: pair for pair, names in swept.VERDICTS.items() for name in names.split()}

_LEAKS = "lets packed documents see each other, or places them wrongly, whatever the batch says"
_UNPACK = "Pass pack=False to the task, or isolate_documents=False to Pretrain to accept that."
_VOUCH = "If you know that it keeps them apart, set model.isolates_documents = True."

_found: "WeakKeyDictionary[Module, dict[str, Form]]" = WeakKeyDictionary()


def form_for(model: Module, width: int) -> Form:
    """Decided once for each model and kind of attention. `width` is a length that it takes."""
    bare = unwrapped(model)
    core = core_of(bare)
    _refuse_old_transformers(config_of(core))
    attention = attention_of(core)
    forms = _found.setdefault(bare, {})
    if attention not in forms:
        forms[attention] = _decide(bare, core, attention, width, is_vouched_for(model))
    return forms[attention]


def names_of(config: Any) -> tuple[str, str]:
    """What the table calls a model, and the text model inside it, such as "lfm2+conv"."""
    text = getattr(config, "text_config", None) or config
    layers = sorted(set(getattr(text, "layer_types", None) or ()) - _PLAIN_LAYERS)
    switches = [
        name if value else f"not_{name}"
        for name, value in _SWITCHES.items()
        if getattr(text, name, None) in (value, "all")
    ]
    traits = "".join(f"+{each}" for each in [*layers, *switches])
    return config.model_type + traits, text.model_type + traits


def _decide(model: Module, core: Module, attention: str, width: int, vouched: bool) -> Form:
    text = text_config_of(core)
    kind = kind_of(core)
    flash = "flash" in attention
    verdict = _verdict(core, flash)
    known = None if verdict in ("leaks", "untried") else _form(verdict)
    forms = _candidates(text, flash) if known is None else [known]
    if vouched:
        return forms[0]
    # Prompt and prefix tuning put their tokens before the row, and drop its positions.
    tuned = getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
    if verdict == "leaks" or tuned:
        where = f" under {attention}" if flash and _verdict(core, False) != "leaks" else ""
        raise ChunkDataError(f"A {'prompt-tuned ' * tuned}{kind} model{where} {_LEAKS}. {_UNPACK}")

    # An attention of the user's own gets no mask from transformers.
    trusted = known is not None and (flash or attention in ("eager", "sdpa", "flex_attention"))
    recurrent = Form.SEQ_IDX in forms[0]
    upgrade = ""
    if known is not None and _is_before_sweep(core):
        trusted = False
        upgrade = f" Upgrade transformers to {'.'.join(map(str, swept.TRANSFORMERS))}."
        if recurrent:  # In half precision, a probe misses a scan that is not told of the documents.
            raise ChunkDataError(
                f"A {kind} model may let packed documents see each other under this release of "
                f"transformers.{upgrade} {_UNPACK} {_VOUCH}"
            )
    if trusted and not recurrent and is_as_swept(model):
        return forms[0]

    # It imports FSDP, which is slow.
    from chunkdata.models.probe import NoProbe, first_passing, isolates

    tried = dict.fromkeys(forms if trusted else [*forms, *_candidates(text, flash)])
    vocabulary = getattr(text, "vocab_size", None)
    found = first_passing(tried, lambda form: isolates(model, form, vocabulary, width))
    if found is None:
        raise ChunkDataError(f"A {kind} model {_LEAKS}.{upgrade} {_UNPACK}")
    if not isinstance(found, NoProbe):
        return found
    # Where a kernel is missing, transformers raises an error rather than pass over `seq_idx`.
    on_gpu = next(model.parameters(), torch.empty(0)).is_cuda
    if trusted and (not recurrent or (on_gpu and found.__cause__ is None)):
        return forms[0]
    kernels = " Its recurrent layers need their kernels for that, on a GPU." * recurrent
    raise ChunkDataError(
        f"A {kind} model may let packed documents see each other, and it could not be tried: "
        f"{found}.{kernels}{upgrade} {_UNPACK} {_VOUCH}"
    )


def _verdict(core: Module, flash: bool) -> str:
    """A form's name, "leaks" or "untried"."""
    if not author_of(core).__module__.startswith("transformers.") or not config_of(core):
        return "untried"
    outer, inner = (_VERDICTS.get(name, ["untried"] * 2)[flash] for name in names_of(core.config))
    if "leaks" in (outer, inner):
        return "leaks"
    # Around another text model than in the sweep, it may not hand on what that one needs.
    return outer if "untried" not in (outer, inner) and _form(inner) in _form(outer) else "untried"


def _form(verdict: str) -> Form:
    return Form(sum(Form[name].value for name in verdict.upper().split()))


def _candidates(text: Any, flash: bool) -> list[Form]:
    """In the order of how little they change the batch."""
    forms = [Form.RECURRENT]
    # A short probe in half precision can miss the little that a new recurrent layer lets through.
    if not _RECURRENT_LAYERS.intersection(getattr(text, "layer_types", None) or ()):
        forms = [Form.POSITIONS] * (not flash) + [Form.BOUNDS, Form.BOUNDS | Form.ONE_ROW, *forms]
    return forms + [form | Form.AXES for form in forms]


def is_as_swept(model: Module) -> bool:
    authors = {str(getattr(each.forward, "__module__", "")) for each in model.modules()}
    return release_of("transformers") == swept.TRANSFORMERS and all(
        author.startswith(_STOCK) for author in authors
    )


def _is_before_sweep(core: Module) -> bool:
    checked = names_of(core.config)[0] in _CHECKED_SINCE_LEAST.split()
    return release_of("transformers") < swept.TRANSFORMERS and not checked


def _refuse_old_transformers(config: Any) -> None:
    transformers: Any = sys.modules.get("transformers")
    if transformers is None or not isinstance(config, transformers.PretrainedConfig):
        return
    if release_of("transformers") < _LEAST_TRANSFORMERS:
        raise ChunkDataError(
            f"transformers {transformers.__version__} may let packed documents see each other. "
            f"Upgrade it to {'.'.join(map(str, _LEAST_TRANSFORMERS))}, or do not pack. {_UNPACK}"
        )
