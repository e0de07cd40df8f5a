import copy
import json
import multiprocessing
import pickle
import random
import threading
import warnings

import numpy as np
import pytest
import tiktoken
import tokenizers
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

import chunkdata as cd
from chunkdata.tally import Tally
from chunkdata.tokenizing.backends import FastBackend
from chunkdata.tokenizing.originals import JsonOriginal
from chunkdata.tokenizing.tokenizer import Tokenizer
from tests.support.chat import SMOL, sentencepiece
from tests.support.conversations import reference_tokenizer
from tests.support.data import real_tokens
from tests.support.docs import snippets_of

GPT2 = "openai-community/gpt2"
GPT2_EOS = 50256


def odd_texts():
    rng = random.Random(0)
    letters = "abc XYZ\n\t'’.,-0123é́ß日本語🙂\u200b\u00a0\u2028"
    return ["".join(rng.choices(letters, k=rng.randint(1, 60))) for _ in range(300)]


def encode(tokenizer, texts):
    encoded = tokenizer.encode(texts, Tally())
    return [encoded.row(number).tolist() for number in range(len(texts))]


def tokens_of(texts, tokenizer, **options):
    task = cd.Pretrain(tokenizer, 64, **options)
    loader = cd.load(cd.SequenceReader(texts), task, batch_size=1, shuffle=False)
    return [token for batch in loader for token in real_tokens(batch)]


@pytest.fixture(scope="module")
def gpt2():
    return reference_tokenizer(GPT2)


@pytest.fixture(scope="module")
def wrapped(gpt2):
    return Tokenizer(gpt2)


@pytest.mark.parametrize(
    ("name", "fast"),
    [(GPT2, True), (SMOL, True), ("google-bert/bert-base-uncased", False)],
)
def test_ids_equal_the_originals_and_a_fallback_is_said_once(name, fast):
    stock, texts = tokenizers.Tokenizer.from_pretrained(name), odd_texts()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = Tokenizer(name)
        copy = pickle.loads(pickle.dumps(ours))
        expected = [each.ids for each in stock.encode_batch(texts, add_special_tokens=False)]
        assert encode(ours, texts) == encode(copy, texts) == expected
    assert bool(ours._fast) == bool(copy._fast) == fast
    assert sum("fast tokenizer backend" in str(each.message) for each in caught) == (not fast)


def test_a_chat_task_is_built_while_its_backend_loads_and_no_text_escapes_the_check(monkeypatch):
    built, load, honest = threading.Event(), JsonOriginal.fast, FastBackend.encode

    def late(self):
        assert built.wait(60)
        return load(self)

    def faulty(self, texts, control):
        return honest(self, [text.replace("quokka", "cat") for text in texts], control)

    monkeypatch.setattr(JsonOriginal, "fast", late)
    monkeypatch.setattr(FastBackend, "encode", faulty)
    task = cd.SFT(SMOL, 64)
    built.set()
    rows = cd.SequenceReader([{"prompt": "A quokka?", "response": "A quokka."}])
    with pytest.warns(cd.ChunkDataWarning, match="other ids for"):
        task.tokenizer.encode(["a quokka"])
    (batch,) = cd.load(rows, task, batch_size=1)
    assert task.tokenizer.decode(real_tokens(batch)).count("quokka") == 2


def test_a_backend_that_fails_in_the_background_is_said_once_at_the_first_use():
    stock = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "cat": 1}, "?"))
    ours = Tokenizer(stock, background=True)
    with pytest.warns(cd.ChunkDataWarning, match="cannot load") as caught:
        assert encode(ours, ["cat"]) == encode(ours, ["cat"]) == [[1]]
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_process_that_is_forked_at_once_can_encode(gpt2):
    context, expected = multiprocessing.get_context("fork"), [gpt2.encode("Hello world")]
    ours = Tokenizer(gpt2, background=True)

    def check():
        assert encode(ours, ["Hello world"]) == expected

    child = context.Process(target=check, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_an_object_is_followed_also_where_it_departs_from_its_file():
    # transformers rebuilds this tokenizer without the file's rule for digits.
    stock, texts = reference_tokenizer(SMOL), odd_texts()
    by_object, by_name = Tokenizer(stock), Tokenizer(SMOL)
    assert encode(by_object, texts) == stock(texts).input_ids != encode(by_name, texts)
    assert by_object.fingerprint != by_name.fingerprint


def test_every_way_to_name_a_tokenizer_gives_the_same_ids_and_fingerprint(gpt2, wrapped, tmp_path):
    gpt2.save_pretrained(tmp_path)
    bare = tokenizers.Tokenizer.from_file(hf_hub_download(GPT2, "tokenizer.json"))
    found = list(map(Tokenizer, [GPT2, tmp_path, tmp_path / "tokenizer.json", bare]))
    found.append(wrapped)
    assert len({each.fingerprint for each in found}) == 1
    for each in found:
        assert tokens_of(["Hello world"], each) == [15496, 995, GPT2_EOS]


def test_tiktoken_runs_on_the_fast_backend(gpt2, wrapped):
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    vocabulary = gpt2.get_vocab().items()
    encoding = tiktoken.Encoding(
        "gpt2",
        pat_str=r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
        mergeable_ranks={bytes(map(byte_of.get, t)): n for t, n in vocabulary if n != GPT2_EOS},
        special_tokens={"<|endoftext|>": GPT2_EOS},
    )
    ours, texts = Tokenizer(encoding), [*odd_texts(), "a<|endoftext|>"]
    assert encode(ours, texts) == encoding.encode_ordinary_batch(texts)
    assert (bool(ours._fast), ours.eos_id) == (True, GPT2_EOS)
    assert ours.fingerprint != wrapped.fingerprint
    assert ours.matches(wrapped.fingerprint) and wrapped.matches(ours.fingerprint)


@pytest.mark.filterwarnings("ignore:Not using the fast")
def test_stored_ids_fit_a_tokenizer_with_added_tokens_but_not_one_with_swapped_tokens(tmp_path):
    def tokenizer(*words):
        vocabulary = {word: number for number, word in enumerate(["?", *words])}
        return tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))

    def tokens(data, task):
        return [
            token for batch in cd.load(data, task, batch_size=1) for token in real_tokens(batch)
        ]

    recorded = cd.Pretrain(tokenizer("cat", "dog"), 4, eos_token_id=0)
    cd.tokenize(cd.SequenceReader(["dog"]), recorded, tmp_path, progress=False)
    larger, swapped = tokenizer("cat", "dog", "eel"), tokenizer("dog", "cat")
    assert tokens(tmp_path, cd.Pretrain(larger, 4, eos_token_id=0)) == [2, 0]
    for data, task in [
        (cd.subsample(cd.open_reader(tmp_path), 1), cd.Pretrain(swapped, 4, eos_token_id=0)),
        (tmp_path, cd.SFT(swapped, 4)),
    ]:
        with pytest.raises(cd.ChunkDataError, match="another tokenizer"):
            tokens(data, task)


def test_any_object_with_encode_serves_and_an_unknown_eos_is_asked_for():
    class Bytes:
        def encode(self, text):
            return list(text.encode())

    assert tokens_of(["hi"], Bytes(), eos_token_id=256) == [104, 105, 256]
    with pytest.raises(ValueError, match="Pass eos_token_id="):
        cd.Pretrain(Bytes(), 8)


def test_a_backend_that_disagrees_on_the_data_is_dropped(gpt2, monkeypatch):
    ours, honest = Tokenizer(gpt2), FastBackend.encode

    def faulty(self, texts, control):
        return honest(self, [text.replace("quokka", "cat") for text in texts], control)

    monkeypatch.setattr(FastBackend, "encode", faulty)
    with pytest.warns(cd.ChunkDataWarning, match="other ids for 'a quokka'"):
        assert encode(ours, ["a quokka"]) == [gpt2.encode("a quokka")]
    assert not ours._fast


@pytest.mark.filterwarnings("ignore:Not using the fast")
@pytest.mark.parametrize("name", [GPT2, "google-t5/t5-small"])
def test_control_literals_stay_text_unless_allowed(name):
    stock, ours = reference_tokenizer(name), Tokenizer(name)
    texts = [f"a {stock.eos_token} b {stock.eos_token}"]
    assert tokens_of(texts, ours).count(stock.eos_token_id) == 1
    # Two literals, and no third EOS after the second.
    assert tokens_of(texts, ours, allow_control_tokens=True).count(stock.eos_token_id) == 2


def test_bos_and_eos_are_added_once_where_the_tokenizer_adds_them():
    name = "FacebookAI/roberta-base"
    expected = AutoTokenizer.from_pretrained(name).encode("Hello world")
    ours = Tokenizer(name)
    assert tokens_of(["Hello world", expected], ours) == expected * 2
    assert tokens_of(["Hello world"], ours, add_bos=False, add_eos=False) == expected[1:-1]


def test_truncation_and_padding_in_tokenizer_json_are_not_applied(gpt2, tmp_path):
    bare = tokenizers.Tokenizer.from_file(hf_hub_download(GPT2, "tokenizer.json"))
    bare.enable_truncation(4)
    bare.enable_padding(length=12)
    bare.save(str(tmp_path / "tokenizer.json"))
    texts = ["a", "one two three four five six"]
    assert encode(Tokenizer(tmp_path), texts) == gpt2(texts).input_ids
    assert len(bare.encode(texts[1]).ids) == 12, "the user's object is left as it was"


def test_a_lone_surrogate_is_replaced_and_counted(gpt2, wrapped):
    loader = cd.load(cd.SequenceReader(["a\ud800b"]), cd.Pretrain(wrapped, 8), batch_size=1)
    assert [real_tokens(batch) for batch in loader] == [[*gpt2.encode("a\ufffdb"), GPT2_EOS]]
    assert loader.stats.changed == {"lone_surrogate": 1}


def test_ids_outside_the_vocabulary_are_refused(wrapped):
    with pytest.raises(cd.ChunkDataError, match=r"chunk 1, sample 0: the token id 60000"):
        tokens_of([[1, 2], np.array([3, 60_000])], wrapped)


def test_a_tokenizer_that_is_not_there_is_named(tmp_path):
    with pytest.raises(cd.ChunkDataError, match=r"found no tokenizer\.json"):
        cd.Pretrain(tmp_path, 8)
    with pytest.raises(ValueError, match="not a int"):
        cd.Pretrain(5, 8)


def test_a_saved_folder_keeps_its_named_chat_templates(tmp_path):
    saved = AutoTokenizer.from_pretrained(GPT2)
    saved.chat_template = {"default": "{{ 1 }}", "tool_use": "{{ 2 }}", "rag": "{{ 3 }}"}
    saved.save_pretrained(tmp_path)
    assert Tokenizer(tmp_path).chat_templates == saved.chat_template


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("scheme", ["first", "always", "never"])
def test_a_metaspace_tokenizer_gets_its_own_ids_from_the_fast_backend(scheme, split):
    stock = copy.deepcopy(sentencepiece("first").backend_tokenizer)
    stock.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=split)
    stock.add_tokens([tokenizers.AddedToken("<t>", normalized=False)])
    rng, ours = random.Random(0), Tokenizer(stock)
    words = ["Hello", "there", " ", "  ", "\n", "\u2581", "<t>", "</s>", "<|end|>", "é", "you"]
    texts = ["".join(rng.choices(words, k=rng.randrange(6))) for _ in range(500)]
    for control in (False, True):
        stock.encode_special_tokens = not control
        expected = [stock.encode(text, add_special_tokens=False).ids for text in texts]
        found = ours.encode(texts, control=control)
        assert [found.row(number).tolist() for number in range(500)] == expected
    assert ours._fast


@pytest.mark.parametrize("split", [False, True, None])
@pytest.mark.parametrize("merges_reach_across_spaces", [False, True])
def test_a_model_with_byte_fallback_gets_its_own_ids_in_any_script(
    split, merges_reach_across_spaces
):
    known = ["the cat", "naïve café", "猫が好き", "привет", "🙂", "a  b", "   x", "1\n2"]
    trained = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    trained.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(
        split=not merges_reach_across_spaces
    )
    trained.train_from_iterator(known * 9, tokenizers.trainers.BpeTrainer(show_progress=False))
    spec = json.loads(trained.to_str())
    size = len(spec["model"]["vocab"])
    spec["model"]["vocab"] |= {f"<0x{byte:02X}>": size + byte for byte in range(256)}
    stock = tokenizers.Tokenizer.from_str(json.dumps(spec | {"pre_tokenizer": None}))
    if split is None:  # as Llama 2 has it
        steps = (
            tokenizers.normalizers.Prepend("\u2581"),
            tokenizers.normalizers.Replace(" ", "\u2581"),
        )
        stock.normalizer = tokenizers.normalizers.Sequence(list(steps))
    else:
        stock.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("\u2581", "first", split)
    stock.add_special_tokens(["</s>"])
    # The last ones begin with the same bytes as characters that it has.
    words = [*known, " ", "\u2581", "</s>", "<0x41>", "Z", "\0", "ß", "ぎ", "猪", "🙃", "🚀"]
    rng, ours = random.Random(0), Tokenizer(stock)
    texts = ["".join(rng.choices(words, k=rng.randrange(8))) for _ in range(1000)]
    ours.wait()
    assert bool(ours._fast._stumps) == (split or not merges_reach_across_spaces)
    for control in (False, True):
        stock.encode_special_tokens = not control
        expected = [stock.encode(text, add_special_tokens=False).ids for text in texts]
        found = ours._fast.encode(texts, control)
        assert [found.row(number).tolist() for number in range(1000)] == expected


def test_the_snippet_in_the_docs_gets_the_id_of_its_added_token():
    (snippet,) = snippets_of("docs/tokenizers.md")
    exec(snippet, {})
