"""What Pretrain makes of text files, and of texts that spell control tokens."""

import gzip
import textwrap
from collections import Counter
from functools import cache

import pytest
from transformers import AutoTokenizer

import chunkdata as cd

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
END = "<|endoftext|>"
reference = cache(AutoTokenizer.from_pretrained)


@cache
def ours(name):
    return cd.Pretrain(name, 2).tokenizer


def loaded(data, name=GPT2, task=None, seq_len=1024, **options):
    task = cd.Pretrain(ours(name), seq_len, **task or {})
    return cd.load(data, task, batch_size=4, **{"shuffle": False} | options)


def ids_in(loader):
    return [n for batch in loader for n in batch["input_ids"][batch["segment_ids"] > 0].tolist()]


def documents(path, **options):
    """Split at the EOS token, so a mark that was spelled out would stay in them."""
    found = [[]]
    for number in ids_in(loaded(path, **options)):
        found.append([]) if number == 50256 else found[-1].append(number)
    assert found.pop() == []
    return [reference(GPT2).decode(each, clean_up_tokenization_spaces=False) for each in found]


def sentences(count, first=0):
    return " ".join(
        f"The mole {n} dug a {'very ' * (n % 4)}long tunnel." for n in range(first, first + count)
    )


def book(paragraphs):
    return "\n\n".join(textwrap.fill(sentences(9, 9 * n)) for n in range(paragraphs)) + "\n"


PROSE = {
    "book.txt": book(8),
    "wrapped.txt": textwrap.fill(sentences(80)),
    "paragraphs.txt": "\n\n".join(sentences(1 + n % 20) for n in range(30)),
    "notes.md": "Moles\nThey dig.\nThey sleep.\n",
    "headings.txt": "# Moles\nThey dig.\n## Toads\nThey sleep.\n",
    "code.txt": "def dig(mole):\n    return mole.tunnel\nprint(dig(a mole))\n",
}


@pytest.mark.parametrize("name", PROSE)
def test_prose_is_one_document_with_its_newlines(tmp_path, name):
    (tmp_path / name).write_bytes(b"\xef\xbb\xbf" + PROSE[name].replace("\n", "\r\n").encode())
    assert documents(tmp_path / name) == [PROSE[name]]


@pytest.mark.parametrize(
    ("name", "chunk_bytes"), [("a.txt", 40_000), ("a.txt", 600_000), ("a.txt.gz", None)]
)
def test_a_book_beyond_the_limit_on_records_streams_with_one_bos_and_eos(
    tmp_path, name, chunk_bytes
):
    text = book(2200)
    (tmp_path / name).write_bytes(gzip.compress(text.encode()) if "gz" in name else text.encode())
    options = {"chunk_bytes": chunk_bytes, "max_record_bytes": 300_000}
    found = documents(tmp_path / name, task={"bos_token_id": 0}, **options)
    assert len(text) > 600_000 and found == ["!" + text]


def test_a_book_can_be_split(tmp_path):
    (tmp_path / "a.txt").write_text(text := book(600))
    sides = cd.split(cd.open_reader(tmp_path), {"train": 0.5, "test": 0.5}).values()
    parts = [reference(GPT2).decode(ids_in(loaded(side))).replace(END, "") for side in sides]
    assert Counter("".join(parts).splitlines()) == Counter(text.splitlines())


@pytest.mark.parametrize("mark", [END, "</s>", " <|end_of_text|> "])
@pytest.mark.parametrize("chunk_bytes", [37, 10_000])
def test_separator_lines_part_documents(tmp_path, mark, chunk_bytes):
    stories = [f"Story {n}.\n\nIt mentions {END} in passing.\nThe end." for n in range(12)]
    ends = [f"\n{mark}\n" + f"{mark}\n" * (n % 3 == 0) + "\n" * (n % 2) for n in range(11)]
    text = f"{mark}\n" + "".join(map("".join, zip(stories, [*ends, f"\n{mark}"], strict=True)))
    (tmp_path / "a.txt").write_text(text)
    assert documents(tmp_path, chunk_bytes=chunk_bytes) == stories


@pytest.mark.parametrize("between", [f"{END}\n", END, f"\n{END}"])
def test_a_separator_may_share_its_line(tmp_path, between):
    stories = [f"Story {n}.\nIt goes on.\nThe end." for n in range(5)]
    (tmp_path / "a.txt").write_text(between.join(stories))
    assert [each.strip() for each in documents(tmp_path)] == stories


@pytest.mark.parametrize(
    ("lines", "end"),
    [
        ([sentences(10 + n, n) for n in range(9)], "\n"),
        ([sentences(90, n) for n in range(3)], "\n\n"),
        (["emma", "olivia", "ava"], "\n"),
        (["A mole dug.", "A toad slept."], f"{END}\n"),
    ],
)
def test_a_document_a_line_stays_so(tmp_path, lines, end):
    (tmp_path / "a.txt").write_text("".join(line + end for line in lines))
    assert documents(tmp_path) == lines


def test_lines_that_do_not_tell_need_the_option_or_other_files_that_do(tmp_path):
    lines = [sentences(1, n) for n in range(20)]
    (tmp_path / "a.txt").write_text(text := "\n".join(lines))
    with pytest.raises(cd.ChunkDataError, match=r'a\.txt: its first lines.*document="line"'):
        documents(tmp_path)
    assert documents(tmp_path, document="line") == documents(tmp_path, transform=str.strip) == lines
    assert list(cd.open_dataset(tmp_path, shuffle=False)) == lines
    assert documents(tmp_path, document="prose") == [text]
    (tmp_path / "b.txt").write_text(book(3))
    assert documents(tmp_path) == [text, book(3)]


def test_a_state_from_lines_goes_on_with_lines_until_its_epoch_ends(tmp_path):
    (tmp_path / "a.txt").write_text(book(20))
    old = loaded(tmp_path, seq_len=32, document="line")
    next(batches := iter(old))
    (loader := loaded(tmp_path, seq_len=32)).load_state_dict(old.state_dict())
    assert ids_in(loader) == ids_in(batches)
    assert ids_in(loader).count(50256) == 1


def ids_of(text, name=GPT2, **task):
    return ids_in(loaded([{"text": text}], name, task))


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (f"A mole dug.{END}", ["A mole dug."]),
        (f"{END}A mole dug.{END}\n", ["A mole dug."]),
        ("<|startoftext|>A mole dug.</s>", ["A mole dug."]),
        (f"One.\n{END}\nTwo.{END}Three", ["One.", "Two.", "Three"]),
        (f"One. {END} Two.", ["One. ", "Two."]),
        (f"The mark {END} ends it.{END}", [f"The mark {END} ends it."]),
    ],
)
def test_an_eos_that_ends_or_parts_texts_is_the_token(text, parts):
    encoded = reference(GPT2)(parts, split_special_tokens=True).input_ids
    assert ids_of(text) == [number for ids in encoded for number in (*ids, 50256)]


@pytest.mark.parametrize(
    "text",
    [
        f"GPT-2 ends texts with {END} and nothing else.",
        f"{END} is a token.",
        f"It is called {END}.",
        f'eos = "{END}"\nprint(eos)',
        f"Use `{END}` here, or ({END}).",
        f"We end with {END}\nand go on.",
        "It cost <s>5</s>",
        "ChatML has <|im_start|> and <|im_end|> as marks.",
    ],
)
@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_a_mention_stays_text(text, name):
    letters = reference(name)(text, split_special_tokens=True).input_ids
    assert ids_of(text, name) == [*letters, reference(name).eos_token_id]


def test_a_templated_chat_gets_its_tokens_or_a_refusal(tmp_path):
    chat = [{"role": "user", "content": "say hi"}, {"role": "assistant", "content": "hi"}]
    text = reference(SMOL).apply_chat_template(chat, tokenize=False)
    expected = reference(SMOL)(text.rstrip()).input_ids
    (batch,) = loaded([{"text": text}], SMOL)
    assert ids_in([batch]) == expected and batch["segment_ids"].max() == 1
    (tmp_path / "a.txt").write_text(text)
    assert ids_in(loaded(tmp_path, SMOL)) == expected
    asking = ids_of(text.replace("say hi", "is <|im_start|> a token?"), SMOL)
    assert asking.count(1) == expected.count(1) == 3
    with pytest.raises(cd.ChunkDataError, match=r"framed by <\|im_.*allow_control_tokens=False"):
        ids_of(text)
    assert ids_of(text, allow_control_tokens=False) == [*reference(GPT2)(text).input_ids, 50256]
