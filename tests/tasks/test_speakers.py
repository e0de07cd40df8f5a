"""Speakers' names that a chat template leaves out."""

import pytest

import chunkdata as cd
from tests.support.conversations import chat, load_all, targets, tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")
NAMING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.name ~ ': ' if m.name else '' }}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def said_by(*names):
    messages = chat("I like tea.", "Noted.", "What do I like?", "I do not know.")
    return [each | {"name": n} if n else each for each, n in zip(messages, names, strict=True)]


def row_for(task, messages):
    if task is cd.Preference:
        worse = {"role": "assistant", "content": "Tea."}
        return {"prompt": messages[:-1], "chosen": messages[-1:], "rejected": [worse]}
    return {"messages": messages}


@pytest.mark.parametrize("task", [cd.SFT, cd.Preference, cd.Prompts])
@pytest.mark.parametrize("several", [("ann", None, "bob", None), (None, "judge", None, "critic")])
def test_several_speakers_of_a_role_are_doubtful_and_a_single_one_is_not(task, several):
    single = [("ann", "bot", "ann", "bot"), ("ann", None, None, None)]
    rows = [row_for(task, said_by(*names)) for names in [*single, several]]
    _, stats = load_all(rows, task(tokenizer(), 128))
    assert (stats.samples, dict(stats.left_out)) == (2, {"unrendered_speakers": 1})
    with pytest.raises(cd.ChunkDataError, match=r"would speak as one .*keep_doubtful=True"):
        load_all(rows[2:], task(tokenizer(), 128))
    _, stats = load_all(rows[2:], task(tokenizer(), 128, keep_doubtful=True))
    assert (stats.samples, stats.changed["unrendered_speakers"]) == (1, 1)


def test_a_template_that_writes_the_names_trains_them_all():
    rows = [{"messages": said_by("ann", None, "bob", None)}]
    (batch,), stats = load_all(rows, cd.SFT(tokenizer(), 128, chat_template=NAMING))
    assert targets(batch) == ["Noted.<|im_end|>", "I do not know.<|im_end|>"]
    assert not stats.left_out
