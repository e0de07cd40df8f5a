"""Whether a model keeps packed documents apart, found by running it on a few tokens.

row 0   c c c c c b b b a a a a      B must give the same logits whatever stands before
row 1   a a a a B B B c c c c c      and after it, and the same as it gives alone.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from chunkdata.errors import describe_failure
from chunkdata.models.forms import Form, arrange

_COMMUNICATING = FSDPModule, FullyShardedDataParallel, DistributedDataParallel
_COARSE, _FINE = 0.2, 1e-4


class NoProbe(Exception):
    """The probe cannot tell. The message says why."""


def first_passing(forms: Iterable[Form], passes: Callable[[Form], bool]) -> Form | NoProbe | None:
    """If none passes: what kept the first from being tried, or None if that one failed."""
    outcomes: list[NoProbe | None] = []
    for form in forms:
        try:
            if passes(form):
                return form
            outcomes.append(None)
        except NoProbe as obstacle:
            outcomes.append(obstacle)
    return outcomes[0]


def isolates(model: torch.nn.Module, form: Form, vocabulary: int | None, width: int) -> bool:
    """Leaves the model's modes, gradients and random state as they were, and calls no collective.

    Rows are at most `width` long, which the model is known to take.
    """
    device, weights = device_of(model), list(model.parameters())
    tables = [each for each in model.modules() if isinstance(each, torch.nn.Embedding)]
    vocabulary = vocabulary or (tables[0].num_embeddings if tables else 16)
    end = min(max(width, 5), 48)
    start, stop = end // 3 + 1, 2 * end // 3 + 1

    def logits(ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        inputs = {"input_ids": ids.to(device), "position_ids": positions.to(device)}
        output = forward(model, arrange(inputs, form, positions) | {"use_cache": False})
        return output.reshape(*ids.shape, -1).float().cpu()

    def changing(first: int, last: int) -> torch.Tensor:
        changed = torch.stack([other[0], ids[1]])
        changed[1, first:last] = other[1, first:last]
        return logits(changed, positions)[1, start:stop]

    # The lowest ids are often control tokens, and the highest stand for images.
    low, span = vocabulary // 8, max(min(vocabulary // 2, 5000), 2)
    draws = torch.from_numpy(np.random.default_rng(0).integers(span, size=(2, end)))
    ids, other = low + draws, low + (draws + span // 2) % span
    sizes = start + 1, end - start - 1, start, stop - start, end - stop
    positions = torch.from_numpy(np.concatenate([np.arange(size) for size in sizes])).view(2, end)
    document = ids[1:, start:stop].to(device)
    with undisturbed(model, device):
        packed = logits(ids, positions)[1, start:stop]
        before, after = changing(0, start), changing(stop, end)
        own = changing(start, start + 1)
        try:  # Left to itself, a model may count positions in another way.
            alone = forward(model, {"input_ids": document, "use_cache": False})
        except NoProbe:
            alone = logits(document, positions[1:, start:stop])
        alone = alone.reshape(packed.shape).float().cpu()

    if not packed.isfinite().all():
        raise NoProbe("its logits are not finite")
    if torch.equal(own[1:], packed[1:]) and any(w.ndim > 1 and not w.any() for w in weights):
        raise NoProbe("weights that are still zero keep every token from seeing any other")

    rounding = rounding_of(model, packed)
    # With equal shapes B comes out bit for bit, unless it shares experts or a scale with others.
    experts, coarse = has_experts(model), rounding == _COARSE
    # `mamba_ssm` sums across documents, and so rounds with those before B. In one row `after` shows
    # that too, as it changes row 0. In float32 it is far less than a token that B sees can do.
    faint = min(distance(torch.cat([packed[:1], own[1:]]), packed) / 1000, 1e-4)
    allowed = rounding if experts or (coarse and distance(after, packed)) else max(faint, 1e-6)
    moved = max(distance(before, packed), distance(after, packed))
    return distance(alone, packed) < max(rounding, 5e-3) and moved < allowed


def distance(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Relative to the spread of the expected logits."""
    return float((found - expected).norm() / (expected - expected.mean()).norm().clamp(min=1e-30))


def device_of(model: torch.nn.Module) -> torch.device:
    """Where a probe runs. Raises if it cannot."""
    weights = list(model.parameters())
    if any(each.is_meta for each in weights):
        raise NoProbe("its weights are on the meta device")
    if any(map(_is_sharded, model.modules())):
        raise NoProbe("it is sharded over ranks")
    return weights[0].device if weights else torch.device("cpu")


def rounding_of(model: torch.nn.Module, logits: torch.Tensor) -> float:
    """How far, relative to their spread, logits may move when only the batch's shape changes."""
    weights = list(model.parameters())
    coarse = device_of(model).type != "cpu" or any(
        half in (each.dtype for each in weights) or logits.to(half).eq(logits).all()
        for half in (torch.float16, torch.bfloat16)
    )
    return _COARSE if coarse else _FINE


def has_experts(model: torch.nn.Module) -> bool:
    return any("expert" in name for name, _ in model.named_parameters())


def _is_sharded(module: torch.nn.Module) -> bool:
    # Between steps, FSDP1 leaves a module with views of memory that it has freed.
    views = [each for each in vars(module).values() if type(each) is torch.Tensor]
    return (
        isinstance(module, _COMMUNICATING)
        or any(isinstance(w, DTensor) or hasattr(w, "ds_id") for w in module.parameters(False))
        or any(w.numel() and not w.is_sparse and not w.untyped_storage().size() for w in views)
    )


def forward(model: torch.nn.Module, inputs: dict[str, Any]) -> torch.Tensor:
    """The logits, or whatever else the model gives for each token."""
    ids = inputs["input_ids"]
    spare = {"labels": ids, "num_items_in_batch": torch.ones((), device=ids.device)}
    for name, parameter in inspect.signature(model.forward).parameters.items():
        if name in spare and parameter.default is parameter.empty:
            inputs[name] = spare[name]
    try:
        output = model.forward(**inputs)  # Hooks on the model are for the user's batches.
    except NoProbe:
        raise
    except Exception as error:
        raise NoProbe(f"it failed with {describe_failure(error).rstrip('.')}") from error
    values = output.values() if isinstance(output, Mapping) else output
    values = values if isinstance(output, Mapping | tuple | list) else [output]
    for each in [getattr(output, "logits", None), *values]:
        if isinstance(each, torch.Tensor) and each.shape[:2] == ids.shape:
            return each
    raise NoProbe("it returns no logits for each token")


@contextlib.contextmanager
def undisturbed(model: torch.nn.Module, device: torch.device) -> Iterator[None]:
    training = [each for each in model.modules() if each.training]
    devices = [] if device.type == "cpu" else [device]
    with (
        torch.random.fork_rng(devices, device_type=device.type),
        torch.compiler.set_stance("force_eager"),
        torch.no_grad(),
        _NoCollectives(),
    ):
        try:
            for each in training:  # not `eval`, in which some adapters merge their weights
                each.training = False
            yield
        finally:
            for each in training:
                each.training = True
            # The caller's autocast would reuse these casts of the weights, which have no gradient.
            torch.clear_autocast_cache()


class _NoCollectives(torch.overrides.TorchFunctionMode):
    """Other ranks may not be probing, and would never answer."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if "c10d" in str(getattr(func, "__module__", "")):
            raise NoProbe("it communicates with other ranks")
        return func(*args, **(kwargs or {}))
