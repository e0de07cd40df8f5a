"""Whether a model is right for packed conversations with images, found by running it on some.

row 0   a a I I a a | B B B B B B J J B B      Each must give the logits that it gives alone. B's
row 1   c c c c c c K K c c | d d L L d d      must not move with the others, nor with its own later
                                               tokens, which stand where the row has an image.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from chunkdata.errors import describe_failure
from chunkdata.images.decoding import pillow
from chunkdata.images.pixels import PixelWork
from chunkdata.images.processor import Processor
from chunkdata.images.reference import Placed, Reference
from chunkdata.models.forms import Form
from chunkdata.models.image_forms import arrange_images
from chunkdata.models.probe import (
    NoProbe,
    device_of,
    distance,
    forward,
    has_experts,
    rounding_of,
    undisturbed,
)
from chunkdata.readers.origins import Origin

_WIDE, _TALL = (112, 56), (56, 112)
_WORDS = 4
_COMPARED_LOGITS = 512


class _ProbeSample(NamedTuple):
    ids: torch.Tensor
    start: int  # of its image
    image: Reference


def isolates_images(model: torch.nn.Module, core: Any, form: Form, processor: Processor) -> bool:
    """Leaves the model as it was, and calls no collective."""
    device, random = device_of(model), np.random.default_rng(0)

    def conversation(size: tuple[int, int], words: int) -> _ProbeSample:
        noise = pillow().fromarray(random.integers(256, size=(6, 6, 3), dtype=np.uint8))
        image = Reference(noise.resize(size), size, "an image of noise", Origin("the probe", "", 0))
        image = replace(image, ids=processor.tokens_of([image])[0].ids)
        text = random.choice(processor.word_ids, words + _WORDS)
        ids = np.concatenate([text[:words], image.ids, text[words:]])
        return _ProbeSample(torch.from_numpy(ids.astype(np.int64)), words, image)

    def logits(rows: Sequence[Sequence[_ProbeSample]], is_packed: bool = True) -> torch.Tensor:
        try:
            inputs, images = _inputs(rows, processor)
            positions = inputs["position_ids"]
            inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
            if is_packed:
                inputs = arrange_images(inputs, form, core, positions, images)
            else:
                del inputs["position_ids"]
        except Exception as error:
            raise NoProbe(f"its inputs cannot be made ({describe_failure(error)})") from error
        output = forward(model, inputs | {"use_cache": False})
        return output[..., :_COMPARED_LOGITS].flatten(0, 1).float().cpu()

    a, d, other_a, other_d = (conversation(_WIDE, _WORDS) for _ in range(4))
    b, c, other_b, other_c = (conversation(_TALL, len(a.ids)) for _ in range(4))
    own = slice(len(a.ids), len(a.ids) + len(b.ids))
    # Within the stretch that the row's first image has, and before the last token.
    cuts = a.start + len(a.image.ids) // 2, len(b.ids) - 1
    with undisturbed(model, device):
        packed = logits([[a, b], [c, d]])
        alone = torch.cat([logits([[each]], is_packed=False) for each in (a, b, c, d)])
        changes = [(logits([[other_a, b], [other_c, other_d]])[own], packed[own])]
        for cut in cuts:
            later = b._replace(ids=torch.cat([b.ids[:cut], other_b.ids[cut:]]))
            changes.append((logits([[a, later], [c, d]])[own][:cut], packed[own][:cut]))
    if not packed.isfinite().all():
        raise NoProbe("its logits are not finite")

    rounding = rounding_of(model, packed)
    # With equal shapes B comes out bit for bit, unless it shares experts with the others.
    allowed = rounding if has_experts(model) else 1e-5
    moved = max(distance(*pair) for pair in changes)
    return distance(packed, alone) < max(rounding, 1e-3) and moved < allowed


def _inputs(
    rows: Sequence[Sequence[_ProbeSample]], processor: Processor
) -> tuple[dict[str, torch.Tensor], list[Placed]]:
    ids = torch.stack([torch.cat([each.ids for each in row]) for row in rows])
    counted = [torch.cat([torch.arange(len(each.ids)) for each in row]) for row in rows]
    positions = torch.stack(counted)
    images = [
        Placed(number, sum(len(before.ids) for before in row[:place]) + each.start, each.image)
        for number, row in enumerate(rows)
        for place, each in enumerate(row)
    ]
    work = PixelWork(processor, images, (positions == 0).cumsum(1), packed=True)
    return {"input_ids": ids, "position_ids": positions, **work.all_at_once().tensors}, images
