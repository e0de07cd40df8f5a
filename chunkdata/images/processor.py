"""A transformers processor, asked for the tokens of images and for their pixels."""

import copy
import json
import uuid
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray

from chunkdata.errors import BadSample, ChunkDataError, describe_failure, require
from chunkdata.hashing import digest
from chunkdata.images.decoding import pillow
from chunkdata.images.families import family_of, is_stock
from chunkdata.images.reference import ImageSize, Reference
from chunkdata.tokenizing.description import is_processor

WORD = "a"  # stands for the text around images
AS_BYTES = {"do_rescale": False, "do_normalize": False}

_SMALL: ImageSize = 64, 64
_TRIED_SIZES = (640, 480), (500, 365), (90, 400), (260, 1200)
# Below this, processors take an edge for the colours, or scale it to nothing.
_LEAST_USUAL_EDGE = 5
_MOST_REMEMBERED = 4096
# These spare nine tenths of the work, and change no size.
_ONLY_COUNTING = {**AS_BYTES, "resample": 0}
_OF_TEXT = "input_ids", "attention_mask", "position_ids", "labels"
# Of the settings that may decide tokens. Others come and go with the releases of transformers.
_DECIDING = "size", "split", "crop", "patch", "pixels", "tile", "seq_len", "token", "scan", "select"

_living: "WeakValueDictionary[str, Processor]" = WeakValueDictionary()


class ImageTokens(NamedTuple):
    """What a marker becomes. The texts at its ends may merge with their neighbours."""

    before: str
    ids: NDArray[np.int32]
    after: str


class Output(NamedTuple):
    """Of one call, for several conversations."""

    ids: torch.Tensor
    by_token: dict[str, torch.Tensor]  # such as `token_type_ids`
    by_image: dict[str, torch.Tensor]


def load_processor(name: str, trust_remote_code: bool = False) -> Any:
    transformers = require("transformers", "images", "Loading a processor")
    pillow()
    try:
        found = transformers.AutoProcessor.from_pretrained(
            name, trust_remote_code=trust_remote_code
        )
    except ImportError:  # It names what this processor needs, such as torchvision.
        raise
    except Exception as error:
        raise ChunkDataError(
            f"The processor {name!r} cannot be loaded ({describe_failure(error)}). Give a hub "
            "name, or a folder that processor.save_pretrained has written."
        ) from error
    if not is_processor(found):
        raise ChunkDataError(
            f"The processor {name!r} is a {type(found).__name__}, which does not take both images "
            "and text. For text alone, name it as the tokenizer."
        )
    return found


def is_by_token(name: str, tensor: torch.Tensor, ids: torch.Tensor) -> bool:
    return tensor.shape[:2] == ids.shape and not name.startswith(("pixel", "image"))


class Processor:
    """Wraps a copy of the user's own. Thread-safe, and picklable if that is."""

    def __init__(self, original: Any) -> None:
        pillow()
        # Each call sets a tokenizer's padding, which threads cannot share with the user's calls.
        self._original = copy.deepcopy(original)
        self._tokenizer = tokenizer = self._original.tokenizer
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        self.name, self.family = type(original).__name__, family_of(original)
        self.marker = str(getattr(original, "image_token", None) or "")
        marker_ids = tokenizer.encode(self.marker, add_special_tokens=False)
        if len(marker_ids) != 1:
            raise ChunkDataError(
                f"This {self.name} has no image_token that is one token of its tokenizer, so it "
                "is unknown where its images stand. For text alone, pass processor.tokenizer."
            )
        self.marker_id: int = marker_ids[0]
        added = tokenizer.get_added_vocab()
        self._added = {number: text for text, number in added.items() if text.strip()}
        self._added[self.marker_id] = self.marker
        self._known: dict[Hashable, list[ImageTokens]] = {}
        try:
            (small,) = self._ask([blank(_SMALL)])
        except Exception as error:
            raise ChunkDataError(
                f"This {self.name} fails on a plain image ({describe_failure(error)}). For text "
                "alone, pass processor.tokenizer."
            ) from error
        # No message may spell these.
        self.tokens = {self._added[n] for n in small.ids.tolist() if n in self._added}
        self.tokens.add(self.marker)
        self.placeholder_id = int(np.bincount(small.ids).argmax())
        self.key = uuid.uuid4().hex
        _living[self.key] = self

    def settings(self) -> str:
        own = self._original.image_processor.to_dict() | {
            f"processor {name}": value
            for name, value in self._original.to_dict().items()
            if not isinstance(value, Mapping)
        }
        deciding = {
            name: value
            for name, value in sorted(own.items())
            if value is not None and any(word in name for word in _DECIDING)
        }
        return f"{self.name}, hash {digest(json.dumps(deciding, sort_keys=True, default=str))}"

    def tokens_of(self, images: Sequence[Reference]) -> list[ImageTokens]:
        """Those of one conversation. Raises BadSample."""
        try:
            if self.family:
                return [self._by_size(image.size) for image in images]
            if not is_stock(self._original):
                return self._ask([image.open() for image in images])
            # Some give an image fewer tokens if it has company.
            sizes = tuple(image.size for image in images)
            return self._remembered(sizes, sizes)
        except (ChunkDataError, MemoryError):
            raise
        except Exception as error:
            shown = ", ".join(f"{each.name} of {each.size[0]} x {each.size[1]}" for each in images)
            raise BadSample(
                f"the processor refuses {shown} pixels ({describe_failure(error)}). Resize the "
                "image, or drop the row.",
                "bad_image",
            ) from error

    def _by_size(self, size: ImageSize) -> ImageTokens:
        is_usual = min(size) >= _LEAST_USUAL_EDGE and self._has_shortcut
        return (self._shortcut(size) if is_usual else None) or self._remembered((size,), [size])[0]

    def _shortcut(self, size: ImageSize) -> ImageTokens | None:
        assert self.family is not None
        key: Any = self.family.key_of(self._original.image_processor, size)
        if key is None:
            return None
        if self.family.key_is_count:
            return ImageTokens("", np.broadcast_to(np.int32(self.marker_id), key), "")
        return self._remembered(("like", key), [size])[0]

    @cached_property
    def _has_shortcut(self) -> bool:
        for size in _TRIED_SIZES:
            quick, (slow,) = self._shortcut(size), self._ask([blank(size)])
            if not quick or not np.array_equal(quick.ids, slow.ids) or quick[::2] != slow[::2]:
                return False
        return True

    def _remembered(self, key: Hashable, sizes: Sequence[ImageSize]) -> list[ImageTokens]:
        """Many sizes share a key, so lru_cache would not do."""
        if (found := self._known.get(key)) is None:
            if len(self._known) >= _MOST_REMEMBERED:
                self._known = {}
            found = self._known[key] = self._ask([*map(blank, sizes)])
        return found

    def _ask(self, images: list[Any]) -> list[ImageTokens]:
        """The processor's own word on the images of one conversation."""
        tokenizer = self._tokenizer
        text = tokenizer.eos_token.join([WORD + self.marker + WORD] * len(images))
        output = self.call([text], [images], **_ONLY_COUNTING if self.family else {})
        ids = output.ids[0].numpy().astype(np.int32)
        ids = ids[int(ids[0] == tokenizer.bos_token_id) :]
        parts = np.split(ids, np.flatnonzero(ids == tokenizer.eos_token_id))[: len(images)]
        return [self._parted(part[bool(number) :]) for number, part in enumerate(parts)]

    def _parted(self, ids: NDArray[np.int32]) -> ImageTokens:
        added = [place for place, number in enumerate(ids.tolist()) if number in self._added]
        start, stop = added[0], added[-1] + 1
        before, after = (
            self._tokenizer.decode(each.tolist(), clean_up_tokenization_spaces=False)
            for each in (ids[:start], ids[stop:])
        )
        return ImageTokens(before.partition(WORD)[2], ids[start:stop], after.rpartition(WORD)[0])

    def call(self, texts: list[str], images: list[list[Any]], **options: Any) -> Output:
        options = {**(self.family.options if self.family else {}), **options}
        fixed = {"add_special_tokens": False, "padding": True, "return_tensors": "pt"}
        found = self._original(text=texts, images=images, **fixed, **options)
        output = Output(found["input_ids"], {}, {})
        for name in (name for name in found if name not in _OF_TEXT):
            tensor = torch.as_tensor(found[name])
            into = output.by_token if is_by_token(name, tensor, output.ids) else output.by_image
            into[name] = tensor
        return output

    def shrunk(self, image: Any) -> Any:
        """Scaled down as the processor would do it first, but without its copies of the whole."""
        size = self._first_size(image)
        if not size or max(size) >= max(image.size) or min(size) < _LEAST_USUAL_EDGE:
            return image
        return self._scaled(image) if self._scales_as_pillow else image

    def _first_size(self, image: Any) -> ImageSize | None:
        scaled = self.family.scaled if self.family else None
        return scaled(self._original.image_processor, image.size) if scaled else None

    def _scaled(self, image: Any) -> Any:
        return image.resize(self._first_size(image), self._original.image_processor.resample)

    @cached_property
    def _scales_as_pillow(self) -> bool:
        """Those that use torchvision round differently."""
        images = self._original.image_processor
        if not isinstance(images.resample, int):
            return False
        edge = images.size["longest_edge"]
        shape = edge // 9 + 9, edge + 21, 3
        image = pillow().fromarray(np.random.default_rng(0).integers(256, size=shape, dtype="u1"))
        theirs, ours = (
            self.call([self.marker], [[each]], **AS_BYTES).by_image["pixel_values"]
            for each in (image, self._scaled(image))
        )
        return theirs.equal(ours)

    @cached_property
    def least(self) -> Output:
        """For a blank image that costs a vision tower little."""
        options = self.family.least if self.family else {}
        return self.call([self.marker], [[blank(_SMALL)]], **options)

    @cached_property
    def shades(self) -> NDArray[Any] | None:
        """`[colour, byte]`: the number that it makes of each. None unless that is worth knowing.

        Pixels can then wait as bytes, and become numbers only as they are written into the batch.
        """
        if not self.family or not self.family.is_heavy:
            return None
        like = self.least.by_image["pixel_values"].numpy()
        every = np.arange(like.size).astype(np.uint8).reshape(*like.shape[-2:], -1)
        image, options = pillow().fromarray(every), {**self.family.least, "do_resize": False}
        raw, final = (
            self.call([self.marker], [[image]], **options, **more).by_image["pixel_values"].numpy()
            for more in (AS_BYTES, {})
        )
        if raw.dtype != np.uint8:
            return None
        shades = np.full((3, 256), np.nan, final.dtype)
        places = np.arange(3)[:, None, None], raw
        shades[places] = final
        return shades if np.isfinite(shades).all() and (shades[places] == final).all() else None

    @property
    def word_ids(self) -> list[int]:
        """Some that are no special tokens."""
        some = range(len(self._tokenizer) // 8, len(self._tokenizer) // 4)[:1000]
        return [number for number in some if number not in self._added]

    def pixel_bytes(self, tokens: int) -> int:
        """About what the tensors take for images of so many tokens."""
        size = sum(each.nbytes for each in self.least.by_image.values())
        return size * tokens // self.least.ids.numel()


class Handle:
    """How a batch holds its processor. A DataLoader's worker pickles each batch, but not that."""

    def __init__(self, key: str, processor: Processor | None = None) -> None:
        self._key, self._processor = key, processor or _living.get(key)

    @classmethod
    def of(cls, processor: Processor) -> "Handle":
        return cls(processor.key, processor)

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle, (self._key,)

    @property
    def processor(self) -> Processor:
        if self._processor is None:
            raise ChunkDataError(
                "This batch was made by a task that this process does not have, and the model's "
                "inputs depend on its processor. Call for_model where the task was made."
            )
        return self._processor


def blank(size: ImageSize) -> Any:
    return pillow().new("RGB", size, "white")
