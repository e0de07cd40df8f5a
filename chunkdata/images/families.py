"""What is known of some processors, so that they need not be asked about every size of image.

None of it is trusted blindly: `Processor` tries a shortcut before it uses it, and the tokens of
each image are compared with the real ones when its pixels are made.
"""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from chunkdata.images.reference import ImageSize

_LONGEST_IDEFICS_EDGE = 4096


class Family(NamedTuple):
    # From the image processor and a size, a key that sizes with equal tokens share. None if the
    # settings allow no such thing.
    key_of: Callable[[Any, ImageSize], Hashable]
    key_is_count: bool = False  # of the markers that are all of its tokens
    axis: int = 0  # along which the tensors of several images are joined
    options: Mapping[str, Any] = {}  # for every call
    least: Mapping[str, Any] = {}  # for the cheapest image that the model takes
    is_heavy: bool = False  # if so, pixels wait as bytes. They are `[..., colours, height, width]`.
    is_plain: bool = False  # whether its model takes images just as it takes text
    # The size to which it first scales an image, if it does.
    scaled: Callable[[Any, ImageSize], ImageSize | None] | None = None


def _shorter(longer: int, like: ImageSize) -> int:
    ratio = like[0] / like[1]
    return int(longer / ratio if like[0] >= like[1] else longer * ratio)


def _to_longest_edge(images: Any, size: ImageSize) -> ImageSize | None:
    edge = images.size.get("longest_edge")
    if not images.do_resize or not edge or edge > _LONGEST_IDEFICS_EDGE:
        return None
    other = _shorter(edge, size)
    other = max(1, other + other % 2)
    return (edge, other) if size[0] >= size[1] else (other, edge)


def _tiles(images: Any, size: ImageSize) -> Hashable:
    """The image is scaled to a longest edge, and then each edge up to whole tiles."""
    if not images.do_image_splitting:
        return ()
    if (scaled := _to_longest_edge(images, size)) is None:
        return None
    tile = images.max_image_size["longest_edge"]
    across = math.ceil(_shorter(math.ceil(max(scaled) / tile) * tile, scaled) / tile)
    return (scaled[0] >= scaled[1], across) if across and min(scaled) > 1 else None


def _cropped(images: Any, size: ImageSize) -> Hashable:
    return () if getattr(images, "do_center_crop", False) or _squashed(images, size) == () else None


def _squashed(images: Any, size: ImageSize) -> Hashable:
    is_fixed = images.do_resize and images.size.get("height")
    return () if is_fixed and not getattr(images, "do_pan_and_scan", False) else None


def _merged_patches(images: Any, size: ImageSize) -> Hashable:
    if not images.do_resize:
        return None
    patches = images.get_number_of_image_patches(size[1], size[0], {})
    return int(patches // images.merge_size**2)


# All tiles are whole, so padding would only add a mask of ones, in int64.
_IDEFICS = Family(
    _tiles,
    axis=1,
    options={"do_pad": False},
    least={"do_image_splitting": False},
    is_heavy=True,
    is_plain=True,
    scaled=_to_longest_edge,
)
_QWEN = Family(_merged_patches, key_is_count=True)
# By the names of the processor and of its image processor.
_FAMILIES = {
    ("Idefics3", "Idefics3"): _IDEFICS,
    ("SmolVLM", "SmolVLM"): _IDEFICS,
    ("Llava", "CLIP"): Family(_cropped),
    ("Llava", "Llava"): Family(_cropped),
    ("Llava", "Siglip"): Family(_cropped),
    ("Gemma3", "Gemma3"): Family(_squashed),
    ("Qwen2VL", "Qwen2VL"): _QWEN,
    ("Qwen2_5_VL", "Qwen2VL"): _QWEN,
    ("Qwen3VL", "Qwen2VL"): _QWEN,
}


def is_stock(processor: Any) -> bool:
    """Those of transformers go by an image's size alone. Any other may look at its pixels."""
    parts = processor, processor.image_processor
    return all(type(each).__module__.startswith("transformers.") for each in parts)


def family_of(processor: Any) -> Family | None:
    outer, inner = (type(each).__name__ for each in (processor, processor.image_processor))
    names = outer.removesuffix("Processor"), inner.partition("ImageProcessor")[0]
    return _FAMILIES.get(names) if is_stock(processor) else None
