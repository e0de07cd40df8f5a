"""Write the made-up data that the manual's guides use, into `data/`. It is the same every time.

python examples/make_data.py
"""

import json
import random
from pathlib import Path

WHO = ["The baker", "A sailor", "My neighbour", "The old judge", "Her brother", "A tired nurse"]
DID = ["found", "painted", "sold", "borrowed", "repaired", "lost", "carried"]
WHAT = ["a bicycle", "the blue door", "two ladders", "an empty crate", "the last boat"]
WHEN = ["on Monday", "before dawn", "in the rain", "after the storm", "last spring"]

rng = random.Random(0)


def pick(options):
    return options[int(rng.random() * len(options))]  # only random() is the same in every Python


def story():
    sentences = (" ".join(map(pick, [WHO, DID, WHAT, WHEN])) for _ in range(pick(range(2, 7))))
    return {"text": ". ".join(sentences) + "."}


def says(role, text):
    return {"role": role, "content": text}


def question(number):
    return says("user", f"What is {number} + 7?")


def answer(number):
    return says("assistant", f"It is {number + 7}.")


def pair(number):
    refusal = says("assistant", "I would rather not say.")
    return {"prompt": [question(number)], "chosen": [answer(number)], "rejected": [refusal]}


def write(name, rows):
    path = Path("data", name)
    lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
    if path.exists() and path.read_bytes() != lines:
        raise SystemExit(f"{path} holds other data. Remove it, or run this in another folder.")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(lines)
    print(f"{path}: {len(rows)} samples")


for shard in range(5):
    write(f"web/{shard}.jsonl", [story() for _ in range(200)])
write("held-out.jsonl", [story() for _ in range(20)])
write("chats.jsonl", [{"messages": [question(n), answer(n)]} for n in range(24)])
write("pairs.jsonl", [pair(number) for number in range(9)])
write("questions.jsonl", [{"prompt": [question(n)], "answer": str(n + 7)} for n in range(30, 35)])
