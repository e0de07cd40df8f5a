"""Fill-in-the-middle, against an oracle that decodes each segment with the stock tokenizer."""

import json
import random
import warnings
from collections import Counter
from functools import cache
from itertools import islice
from pathlib import Path

import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, trainers

import chunkdata as cd
from tests.support.data import write_jsonl
from tests.support.resume import check_restore_at_every_step, run_epoch

FAMILIES = {
    "starcoder": ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    "qwen": ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    "deepseek": ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
    "codellama": ["▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"],
}
END, START, FILE = "<|endoftext|>", "<s>", "<filename>"
WORDS = ["def ", "return ", "x", " = ", "\n", "\n    ", "(", ")", "naïve ", "猫", "🙂", "  "]


def code(count, longest=150, seed=0):
    rng = random.Random(seed)
    sizes = [rng.choice([0, 3, 9, 20, longest]) for _ in range(count)]
    return [f"x{n}" + "".join(rng.choices(WORDS, k=size)) for n, size in enumerate(sizes)]


@cache
def stock(family="starcoder"):
    """Qwen and DeepSeek do not mark theirs as special. Code Llama puts a space before a text."""
    made = tokenizers.Tokenizer(models.BPE(byte_fallback=family == "codellama"))
    if family == "codellama":
        made.pre_tokenizer = pre_tokenizers.Metaspace()
        made.train_from_iterator(code(50), trainers.BpeTrainer(vocab_size=90, show_progress=False))
        spec = json.loads(made.to_str())
        size = len(spec["model"]["vocab"])
        spec["model"]["vocab"] |= {f"<0x{byte:02X}>": size + byte for byte in range(256)}
        made = tokenizers.Tokenizer.from_str(json.dumps(spec | {"pre_tokenizer": None}))
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        made.normalizer = normalizers.Sequence(steps)
        made.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    else:
        made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        made.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=290, initial_alphabet=alphabet, show_progress=False
        )
        made.train_from_iterator(code(50), trainer)
    made.add_special_tokens([END, START, FILE])
    is_special = family in ("starcoder", "codellama")
    made.add_tokens([AddedToken(n, special=is_special, normalized=False) for n in FAMILIES[family]])
    return made


@cache
def ours(family):
    return cd.Pretrain(stock(family), 2).tokenizer


def loaded(texts, seq_len=64, family="starcoder", task=None, **options):
    task = cd.Pretrain(ours(family), seq_len, **{"fim_rate": 0.5} | (task or {}))
    data = cd.SequenceReader(texts, chunk_size=10_000) if isinstance(texts, list) else texts
    return cd.load(data, task, **{"batch_size": 2, "track_origins": True} | options)


def segments(batches):
    """The position of each one's sample, its ids, and its labels."""
    for batch in batches:
        for row, origins in enumerate(batch.origins):
            numbers = batch["segment_ids"][row]
            assert len(origins) == numbers.max()
            for number, origin in enumerate(origins, 1):
                own = (batch[name][row][numbers == number] for name in ("input_ids", "labels"))
                yield origin, *(each.tolist() for each in own)


def parts_of(ids, family="starcoder", bos=()):
    """Prefix, middle and suffix. None for a segment that is not rearranged; it must be whole."""
    made = stock(family)
    marks = [made.token_to_id(name) for name in [*FAMILIES[family], END][:4]]
    if set(marks[:3]).isdisjoint(ids):
        return None
    assert [n for n in ids if n in marks] == marks
    pre, suf, mid, end = map(ids.index, marks)
    assert (ids[:pre], end) == ([*bos], len(ids) - 1)
    spans = ids[pre + 1 : suf], ids[mid + 1 : end], ids[suf + 1 : mid]
    prefix, middle, suffix = (made.decode(each, skip_special_tokens=False) for each in spans)
    if family == "codellama" and prefix:
        assert prefix[0] == " "
        prefix = prefix[1:]
    return prefix, middle, suffix


def tiles(text, excerpts):
    """Whether they make the text in some order."""
    if not excerpts:
        return not text
    return any(
        text.startswith(each) and tiles(text[len(each) :], excerpts - Counter([each]))
        for each in excerpts
    )


def check_texts(batches, texts, family="starcoder", bos=()):
    """Each text arrives once, as excerpts or as its usual ids. Gives the number of the former."""
    excerpts, plain = [Counter() for _ in texts], [Counter() for _ in texts]
    for origin, ids, labels in segments(batches):
        if parts := parts_of(ids, family, bos):
            assert labels[1:] == ids[1:]
            excerpts[origin.position]["".join(parts)] += 1
        else:
            plain[origin.position].update(ids)
    for text, own, ids in zip(texts, excerpts, plain, strict=True):
        usual = [*bos, *stock(family).encode(text).ids, stock(family).token_to_id(END)]
        assert (tiles(text, own) and not ids) if own else ids == Counter(usual), text
    return sum(map(bool, excerpts))


@pytest.mark.parametrize("packing", ["concatenate", "best_fit"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_character_arrives_once_and_each_excerpt_is_whole_in_its_row(family, packing):
    texts, bos = code(200), stock(family).token_to_id(START)
    loader = loaded(texts, 64, family, {"packing": packing, "bos_token_id": bos}, streams=1)
    batches = list(loader)
    chosen, stats = check_texts(batches, texts, family, [bos]), loader.stats
    assert 75 < chosen < 125
    assert (stats.changed, stats.samples) == ({"fill_in_the_middle": chosen}, 200)
    assert stats.targets == sum((batch["labels"] != -100).sum() for batch in batches)
    assert stats.padding < 0.05 * stats.tokens


def test_cuts_fall_evenly_on_all_characters_and_a_text_that_fits_is_not_divided():
    texts = [f"{n:04}return" for n in range(1500)]
    found = [parts_of(ids) for _, ids, _ in segments(loaded(texts, task={"fim_rate": 1}))]
    assert sorted(map("".join, found)) == texts
    cuts = Counter(n for a, b, _ in found for n in (len(a), len(a + b)))
    assert sorted(cuts) == [*range(11)] and min(cuts.values()) > 0.75 * 3000 / 11


def test_other_documents_fill_the_rows_only_if_they_may_be_cut():
    texts = [f"{n:03}" + "#" * 33 for n in range(200)]
    padding = {}
    for packing in "concatenate", "best_fit":
        loader = loaded(texts, task={"packing": packing}, streams=1)
        check_texts(list(loader), texts)
        padding[packing] = loader.stats.padding / loader.stats.tokens
    assert padding["concatenate"] < 0.02 and padding["best_fit"] > 0.5


def test_under_a_stride_only_the_other_documents_overlap():
    texts = code(60)
    found = list(segments(loaded(texts, task={"stride": 40})))
    excerpts = [Counter() for _ in texts]
    for origin, ids, labels in found:
        if parts := parts_of(ids):
            assert labels[1:] == ids[1:]
            excerpts[origin.position]["".join(parts)] += 1
    assert all(tiles(text, own) for text, own in zip(texts, excerpts, strict=True) if own)
    assert any(labels[:24] == [-100] * 24 for *_, labels in found)


def test_choices_follow_from_the_seed_the_pass_and_the_text_alone(tmp_path):
    def excerpts(batches):
        return Counter(filter(None, (parts_of(ids) for _, ids, _ in segments(batches))))

    texts = code(120)
    first = excerpts(loader := loaded(texts, seed=3))
    for name, part in ("a", texts[:50:-1]), ("b", texts[:51]):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": text} for text in part])
    options = {"seed": 3, "chunk_bytes": 900, "streams": 5}
    by_rank, _ = run_epoch(lambda size: loaded(tmp_path, batch_size=size, **options), 3, 1)
    assert excerpts(batch for batches in by_rank for batch in batches) == first
    for other in excerpts(loader), excerpts(loaded(texts, seed=4)):
        assert (other & first).total() < first.total() / 5


@pytest.mark.parametrize("seed", range(6))
def test_no_character_is_lost_or_repeated_when_seq_len_changes_within_a_block(seed):
    rng, texts = random.Random(seed), code(80, 400, seed)
    task, state, batches = {"packing": ["concatenate", "best_fit"][seed % 2]}, None, []
    for steps in 5, 3, 0, 4, None:
        loader = loaded(texts, rng.choice([16, 50, 128]), task=task, streams=2)
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)), adapt=True)
        batches += islice(loader, steps)
        state = loader.state_dict()
    chosen = check_texts(batches, texts)
    assert (loader.stats.changed, loader.stats.samples) == ({"fill_in_the_middle": chosen}, 80)


def test_a_resume_goes_on_with_the_same_rows_and_refuses_another_rate():
    texts = code(25)
    check_restore_at_every_step(lambda size: loaded(texts, batch_size=size))
    with pytest.raises(cd.ChunkDataError, match="fim_rate"):
        loaded(texts, task={"fim_rate": 0.9}).load_state_dict(loaded(texts).state_dict())


@pytest.mark.parametrize("family", FAMILIES)
def test_literals_in_the_code_stay_text(family):
    names = [name.replace("▁<", " <") for name in [*FAMILIES[family], END]]
    texts = [f"x{n} = {json.dumps(names, ensure_ascii=False)}" for n in range(40)]
    found = []
    for _, ids, _ in segments(loaded(texts, 256, family, {"packing": "best_fit"})):
        whole = stock(family).decode(ids[:-1], skip_special_tokens=False).lstrip()
        assert stock(family).token_to_id(END) not in ids[:-1]
        found.append("".join(parts_of(ids, family) or [whole]))
    assert sorted(found) == sorted(texts)


def test_control_tokens_that_frame_a_text_are_not_cut():
    texts = [f"{FILE}x{n}.py\nreturn x" for n in range(40)]
    done = "<fim_prefix>a<fim_suffix>c<fim_middle>b"
    loader = loaded([*(text + END for text in texts), done], task={"fim_rate": 1})
    found = [ids for _, ids, _ in segments(loader)]
    assert sorted("".join(parts_of(ids)) for ids in found) == sorted([*texts, "abc"])
    assert sum(ids.count(stock().token_to_id(FILE)) for ids in found) == 40
    assert loader.stats.changed == {"fill_in_the_middle": 40}


def test_a_lone_surrogate_is_counted_once_and_fim_alone_gives_no_warning():
    loader = loaded(["x\ud800" + "#" * 300], task={"fim_rate": 1})
    assert check_texts(list(loader), ["x\ufffd" + "#" * 300]) == 1
    assert loader.stats.changed == {"fill_in_the_middle": 1, "lone_surrogate": 1}
    with warnings.catch_warnings():
        warnings.simplefilter("error", cd.ChunkDataWarning)
        assert list(loaded(code(9)).dataset)


@pytest.mark.parametrize(
    "row", [{"input_ids": [1, 2]}, {"text": "x x", "input_ids": [1, 2], "labels": [-100, 2]}]
)
def test_tokenized_rows_are_refused(row):
    with pytest.raises(cd.ChunkDataError, match=r"fim_rate cuts a text .* trained as token ids"):
        list(loaded([row]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fim_rate": 50}, "from 0 to 1"),
        ({"fim_rate": float("nan")}, "from 0 to 1"),
        ({"fim_tokens": "<fim_prefix>"}, "fim_tokens must be"),
        ({"fim_tokens": ["<a>", "<b>", "<c>"]}, "'<a>', which is no token"),
        ({"fim_tokens": [1, 2, 99_999]}, "99999, which is no token"),
        ({"fim_tokens": [START, FILE, END]}, "must differ"),
        ({"fim_tokens": ["<fim_prefix>", "<fim_middle>", "<fim_suffix>"]}, "the order of a row"),
        ({"seq_len": 8}, "at least 16"),
        ({"tokenizer": None, "eos_token_id": 0}, "needs a tokenizer"),
        ({"tokenizer": "openai-community/gpt2"}, "none of the usual ones.*fim_tokens="),
    ],
    ids=str,
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        cd.Pretrain(**{"tokenizer": ours("starcoder"), "seq_len": 64, "fim_rate": 0.5} | options)


def test_a_sample_s_field_covers_its_excerpts_and_a_token_s_is_refused():
    rows = [{"text": text, "score": n} for n, text in enumerate(code(30))]
    for batch in loaded(rows, task={"fields": ["score"]}):
        for row, origins in enumerate(batch.origins):
            numbers = batch["segment_ids"][row]
            wanted = [[0, *(each.position for each in origins)][n] for n in numbers]
            assert batch["score"][row].tolist() == wanted
    row = {"text": "x x", "input_ids": [1, 2], "p": [3, 4]}
    with pytest.raises(cd.ChunkDataError, match="trained as token ids"):
        list(loaded([row], task={"fields": {"p": "token"}}))


def test_a_source_of_a_recipe_mixes_with_others_and_can_be_traced(tmp_path):
    stock().save(str(tmp_path / "tokenizer.json"))
    texts = {"web": code(40, seed=1), "code": code(40, seed=2)}
    write_jsonl(tmp_path / "web.jsonl", [{"text": text} for text in texts["web"]])
    write_jsonl(tmp_path / "code.jsonl", [{"content": text} for text in texts["code"]])
    (tmp_path / "run.yaml").write_text(
        """
        task: {name: pretrain, tokenizer: ./tokenizer.json, seq_len: 64}
        sources:
          web: web.jsonl
          code: {paths: code.jsonl, text_field: content, fim_rate: 0.5}
        """
    )
    loader = cd.load_recipe(tmp_path / "run.yaml", batch_size=4, track_origins=True)
    batches = list(loader)
    kinds = Counter((Path(o.source).stem, bool(parts_of(ids))) for o, ids, _ in segments(batches))
    assert kinds.keys() == {("web", False), ("code", False), ("code", True)}
    assert any(len({o.source for row in batch.origins for o in row}) == 2 for batch in batches)
    for step in 0, len(batches) // 2:
        traced = [row["input_ids"] for row in cd.trace(loader, step).rows]
        assert traced == batches[step]["input_ids"].tolist()


def test_tokenize_is_refused(tmp_path):
    with pytest.raises(ValueError, match="tokenize without fim_rate"):
        cd.tokenize([{"text": "x"}], cd.Pretrain(ours("qwen"), 64, fim_rate=0.5), tmp_path)
