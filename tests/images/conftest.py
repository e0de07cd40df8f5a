import pytest
from PIL import ImageFile

from tests.support.s3 import bucket, s3_server  # noqa: F401


@pytest.fixture
def decodes(monkeypatch):
    """The size of each image file that Pillow decodes."""
    sizes, load = [], ImageFile.ImageFile.load

    def counting(image):
        if image.tile:
            sizes.append(image.size)
        return load(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load", counting)
    return sizes
