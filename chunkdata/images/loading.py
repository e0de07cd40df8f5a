"""A processor by its name, for recipes and the command line."""

from typing import Any

from chunkdata.errors import ChunkDataError, describe_failure, require
from chunkdata.images.processor import is_processor
from chunkdata.images.reference import pillow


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
