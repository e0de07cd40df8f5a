"""Small readers, tokenizers and corpora whose every token can be told apart."""

import json

import chunkdata as cd

EOS = 0


class ListReader(cd.ChunkDataReader):
    """Chunks of the given sizes, which together hold 0, 1, 2, ..."""

    def __init__(self, sizes, lazy=False):
        self.sizes, self.lazy = sizes, lazy

    def __len__(self):
        return len(self.sizes)

    def __call__(self, index):
        start = sum(self.sizes[:index])
        samples = range(start, start + self.sizes[index])
        return iter(samples) if self.lazy else list(samples)


class NumberTokenizer:
    """ "3 14 15" is the ids 3, 14 and 15."""

    eos_token_id = EOS

    def encode(self, text):
        return [int(word) if word.isdigit() else 1 for word in text.split()]


def numbered_documents(lengths, first=10):
    """Texts for NumberTokenizer, in which no id repeats."""
    texts = []
    for length in lengths:
        texts.append(" ".join(map(str, range(first, first + length))))
        first += length
    return texts


def ids_of(texts):
    """What Pretrain must deliver of such texts."""
    return [number for text in texts for number in [*map(int, text.split()), EOS]]


def real_tokens(batch):
    return batch["input_ids"][batch["segment_ids"] > 0].tolist()


def write_jsonl(path, rows, opener=open):
    with opener(path, "wt", encoding="utf-8") as stream:
        stream.writelines(json.dumps(row) + "\n" for row in rows)
    return path
