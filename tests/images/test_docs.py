import transformers

from tests.support.docs import snippets_of
from tests.support.images import model_of, processor_of, write_chats


def test_the_snippet_trains(tmp_path, monkeypatch):
    """On a small model of the family, since the real one takes minutes for such a batch."""
    model = model_of("idefics3")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        transformers.AutoModelForImageTextToText, "from_pretrained", lambda _: model
    )
    monkeypatch.setattr(
        transformers.AutoProcessor, "from_pretrained", lambda _: processor_of("idefics3")
    )
    write_chats(tmp_path, 4)
    (snippet,) = snippets_of("docs/images.md")
    exec(snippet, {})
    assert all(each.grad is not None for each in model.parameters())
