"""Trainers on two ranks, of which one has no image in some steps."""

from tests.support.image_trainers import adapter_for, loader_for, online, prompts_of

CASES = [("trainer", "gemma3", False), ("sft", "qwen2_vl", False), ("dpo", "idefics3", False)]
ONLINE_CASES = [("grpo", "idefics3"), ("rloo", "gemma3")]


def train(folder, kind, family, pack):
    loader = loader_for(folder, kind, family, pack)
    # So DDP fails unless every weight gets a gradient.
    made = adapter_for(kind, family, loader, folder / kind, ddp_find_unused_parameters=False)
    made.train()
    return [log["loss"] for log in made.state.log_history[:2]], made.model.state_dict()


def generate(folder, kind, family):
    loader, settings = prompts_of(folder, family, 1), {"ddp_find_unused_parameters": False}
    made, _ = online(kind, family, loader, folder / kind, 1, max_steps=3, **settings)
    made.train()
    return made.model.state_dict()


def main(folder):
    runs = [train(folder, *case) for case in CASES]
    return {"runs": runs, "generated": [generate(folder, *case) for case in ONLINE_CASES]}
