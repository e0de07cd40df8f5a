"""Trainers on two ranks, of which one has no image in some steps: FOLDER."""

import sys
from pathlib import Path

from tests.integrations.training import finish_job
from tests.support.image_trainers import adapter_for, loader_for

CASES = [("trainer", "gemma3", False), ("sft", "qwen2_vl", False), ("dpo", "idefics3", False)]


def train(folder, kind, family, pack):
    loader = loader_for(folder, kind, family, pack)
    # So DDP fails unless every weight gets a gradient.
    made = adapter_for(kind, family, loader, folder / kind, ddp_find_unused_parameters=False)
    made.train()
    return [log["loss"] for log in made.state.log_history[:2]], made.model.state_dict()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    finish_job(folder, [train(folder, *case) for case in CASES])
