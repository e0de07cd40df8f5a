"""The runs whose states of format 3 are stored: some of those of format 2, made anew."""

from tests.release import format_2

CHOSEN = [
    *("jsonl", "jsonl: streams", "jsonl: iterator", "jsonl, no task", "jsonl, unshuffled", "sft"),
    *("jsonl, transform", "jsonl.gz, one file", "parquet, long chunks", "megatron", "bare uint16"),
    *("best fit", "sft, unpacked", "custom lists", "sampler subclass", "parallel", "recipe"),
    *("mixture", "mixture, cycling", "mixture, per stream", "jsonl: in a group, streams=None"),
    *("shards, adapted by rank", "shards, adapted in order", "shards, adapted phases"),
    *("shards, default sizes", "shards, files added", "shards, longer rows"),
]
STORIES = {name: format_2.STORIES[name]._replace(state=None) for name in CHOSEN}
