"""DPO, reward models, GRPO and RLOO, for torchrun and for one process."""

import random
import warnings

import torch
from accelerate.utils import gather_object
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaForSequenceClassification, PreTrainedTokenizerFast, TrainerCallback
from trl import DPOConfig, GRPOConfig, RewardConfig, RLOOConfig

import chunkdata as cd
from chunkdata.integrations.trl import (
    ChunkDPOTrainer,
    ChunkGRPOTrainer,
    ChunkRewardTrainer,
    ChunkRLOOTrainer,
)
from tests.integrations.huggingface_job import arguments
from tests.integrations.training import VOCABULARY, Run, make_model

CONTROL = ["<end>", "<pad>", "<user>", "<assistant>"]
FIRST_NAME = 100  # A prompt's first token is its own, and no answer has one so high.
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end>ENDING{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
GENERATIONS = 2
ONLINE = {"grpo": (ChunkGRPOTrainer, GRPOConfig), "rloo": (ChunkRLOOTrainer, RLOOConfig)}


def make_tokenizer(ending=""):
    """`ending` follows the stop token, as a newline does in many templates."""
    words = CONTROL + [str(number) for number in range(len(CONTROL), VOCABULARY)]
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "4"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(CONTROL)
    template = TEMPLATE.replace("ENDING", ending)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", pad_token="<pad>", chat_template=template
    )


def make_pair(number):
    rng = random.Random(number)

    def says(role, *first):
        words = [*first, *rng.sample(range(10, FIRST_NAME), rng.randint(1, 5))]
        return [{"role": role, "content": " ".join(map(str, words))}]

    prompt = says("user", FIRST_NAME + number)
    sides = {"chosen": says("assistant"), "rejected": says("assistant")}
    return {"prompt": prompt, **sides, "margin": number % 4 / 2}


# On 2 ranks the second step is short: ranks have unlike numbers of pairs, or one has none.
PAIRS = [make_pair(number) for number in range(13)]
PROMPTS = [{"prompt": pair["prompt"], "secret": n} for n, pair in enumerate(PAIRS[:9])]


def pair_setup(kind):
    """The config's class, a model, and the other arguments that TRL's trainer and ours share."""
    if kind.startswith("reward"):
        config = make_model().config
        config.num_labels = 1
        tokenizer = make_tokenizer(" 5 ")
        return RewardConfig, LlamaForSequenceClassification(config), {"processing_class": tokenizer}
    reference = make_model()
    reference.lm_head.weight.data *= 0.5  # so that the first loss is not the same for all pairs
    options = {"ref_model": reference, "processing_class": make_tokenizer()}
    return DPOConfig, make_model(), options


SETTINGS = {
    "dpo": {},
    "dpo packed": {},
    "ipo packed singly": {"loss_type": ["ipo", "apo_zero"], "ld_alpha": 0.5, "learning_rate": 2e-3},
    "dpo singly": {"loss_type": "sigmoid_norm"},
    "reward singly": {},
    "reward": {"center_rewards_coefficient": 0.1},
}


class Watch(TrainerCallback):
    """Puts what was seen during each optimizer step in `steps`, from all ranks."""

    def __init__(self, stop_at=None):
        self.seen, self.steps, self.stop_at = [], [], stop_at

    def on_step_end(self, args, state, control, **objects):
        self.steps.append(gather_object(self.seen.copy()))
        self.seen.clear()
        control.should_training_stop |= state.global_step == self.stop_at


def run_pairs(kind, output, accumulation=2, resume=None):
    config, model, options = pair_setup(kind)
    watch, pack = Watch(), "packed" in kind
    task = cd.Preference(options["processing_class"], 50 if "singly" in kind else 64, pack=pack)
    size, accumulation = (1, 2 * accumulation) if "singly" in kind else (2, accumulation)
    train, held_out = (cd.load(cd.SequenceReader(PAIRS), task, batch_size=size) for _ in "ab")
    empty = []

    def note(module, args):
        if module.training and torch.is_grad_enabled():
            watch.seen += (names := (args[0][args[0] >= FIRST_NAME] - FIRST_NAME).tolist())
            empty.append(not names)

    model.get_input_embeddings().register_forward_pre_hook(note)
    settings = {"max_steps": -1, "num_train_epochs": 1, "logging_steps": 1} | SETTINGS[kind]
    args = arguments(output, config, gradient_accumulation_steps=accumulation, **settings)
    made = (ChunkRewardTrainer if config is RewardConfig else ChunkDPOTrainer)(
        model, args=args, train_dataset=train, eval_dataset=held_out, callbacks=[watch], **options
    )
    made.train(resume)
    logs = [log for log in made.state.log_history if "loss" in log]
    notes = {"logs": logs, "evaluation": made.evaluate(), "empty": any(gather_object(empty))}
    return Run([sorted(set(step)) for step in watch.steps], model.state_dict(), notes)


def make_grpo(output, reward, task=False, batch_size=2, rows=PROMPTS, callbacks=(), **settings):
    tokenizer, (trainer, config) = make_tokenizer(), ONLINE[settings.pop("kind", "grpo")]
    options = {"force_override_state_dict": settings.pop("force", False)}
    task = cd.Prompts(tokenizer, 16) if task else None
    train, held_out = (cd.load(cd.SequenceReader(rows), task, batch_size=batch_size) for _ in "ab")
    defaults = {
        "max_steps": -1,
        "num_train_epochs": 1,
        "num_generations": GENERATIONS,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_completion_length": 3,
        "logging_steps": 1,
    }
    args = arguments(output, config, **defaults | settings)
    options |= {"processing_class": tokenizer, "callbacks": list(callbacks)}
    model = with_reference(output) if args.beta else make_model()
    return trainer(model, reward, args, train_dataset=train, eval_dataset=held_out, **options)


def with_reference(output):
    """TRL loads the reference model by the name of the model. This one differs from it."""
    reference, model = make_model(), make_model()
    reference.lm_head.weight.data *= 0.5
    reference.save_pretrained(output / "reference")
    gather_object([])  # Rank 0 may still be writing.
    model.config._name_or_path = str(output / "reference")
    return model


async def length_of(completion_ids, **others):
    return [float(len(ids)) for ids in completion_ids]


def train_unsampled(made, resume=None):
    """Sampling would depend on the batch's shape. The weights, and the first log."""

    def generate(prompt_ids, *others):
        completions = [
            ids[1:2] + [7] * (n % 2) * (ids[1] % 3 + 1) for n, ids in enumerate(prompt_ids)
        ]
        return (completions, None, None) if isinstance(made.args, GRPOConfig) else completions

    made._generate_single_turn = generate
    made.train(resume)
    return made.model.state_dict(), made.state.log_history[0]


# The second generation is short, and each is trained on in two optimizer steps.
TWICE = {"num_iterations": 2, "rows": PROMPTS[:7], "learning_rate": 0.02}


def run_grpo(output, stop_at=None, resume=None, **settings):
    watch = Watch(stop_at)

    def reward(prompts, completion_ids, secret, log_extra, **others):
        names = [int(prompt[0]["content"].split()[0]) - FIRST_NAME for prompt in prompts]
        watch.seen += zip(names, secret, strict=True)
        log_extra("secret", secret)
        return [number + ids[0] / 1000 for number, ids in zip(secret, completion_ids, strict=True)]

    made = make_grpo(output, reward, callbacks=[watch], **settings)
    made.train(resume)
    notes = {"logs": [log for log in made.state.log_history if "reward" in log]}
    if not stop_at:
        notes |= {"evaluation": made.evaluate(), "evaluated": gather_object(watch.seen)}
    return Run(watch.steps, made.model.state_dict(), notes)


def main(folder):
    results = {kind: run_pairs(kind, folder / kind) for kind in SETTINGS}
    results["grpo"] = run_grpo(folder / "grpo", task=True, batch_size=1, log_completions=True)
    results["rloo"] = run_grpo(folder / "rloo", task=True, batch_size=1, kind="rloo")
    for kind in ONLINE:
        results[kind, "stopped"] = run_grpo(folder / f"{kind} stopped", stop_at=1, kind=kind)
        short = make_grpo(folder / "short", length_of, rows=PROMPTS[:3], kind=kind)
        results[kind, "short"] = train_unsampled(short)
        twice = make_grpo(folder / f"{kind} twice", length_of, kind=kind, **TWICE)
        results[kind, "twice"] = train_unsampled(twice)[0]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make_grpo(
            folder / "lone", lambda prompts, **_: [0.0] * len(prompts), rows=PROMPTS[:1]
        ).train()
    results["said"] = gather_object([str(each.message) for each in caught])
    return results
