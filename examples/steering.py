"""A whole run from one recipe, whose weights follow each source's validation loss.

torchrun --nproc-per-node=2 examples/steering.py runs/steering

steering.yaml has a batch ramp, a longer context, code with fill-in-the-middle, chats in the anneal,
and an excluded document. Kill the job, and start it again on any number of ranks: it goes on as if
nothing had happened. Afterwards, look at any step:

chunkdata trace runs/steering/recipe.yaml --step 35 --state runs/steering/checkpoints
"""

import argparse
import shutil
from pathlib import Path

import torch
import torch.distributed as dist
from common import say, start_ranks, stop_ranks
from steering_data import SPECIAL_TOKENS, write_data, write_tokenizer
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import chunkdata as cd

STEER_EVERY = 8  # optimizer steps
VOCABULARY, LONGEST, WIDTH = 256 + len(SPECIAL_TOKENS), 128, 32


class Model(nn.Module):
    """One layer of attention. It gives the loss of each target, and 0 for other tokens."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 1, 4 * WIDTH, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, batch):
        hidden = self.tokens(batch["input_ids"]) + self.positions(batch["position_ids"])
        logits = self.head(self.layer(hidden, batch.additive_mask()[:, 0]))[:, :-1]
        return nn.functional.cross_entropy(logits.mT, batch["labels"][:, 1:], reduction="none")


def prepare(folder):
    write_data(folder)
    write_tokenizer(folder / "tokenizer")
    (folder / "checkpoints").mkdir(exist_ok=True)
    shutil.copy(Path(__file__).with_suffix(".yaml"), folder / "recipe.yaml")


def report(title, losses):
    say(f"{title}  " + "  ".join(f"{name} {loss:.4f}" for name, loss in losses.items()))


@torch.no_grad()
def validate(model, loaders, device):
    means = {}
    for loader in loaders.values():
        losses = cd.LossBySource(loader)
        for batch in loader:
            losses.update(batch, model(batch.to(device)))
        means |= losses.compute()
    return means


def steer(loader, plan, losses):
    """Of the sources in this phase, those that the model knows least get the most rows."""
    phase = [each for each in plan.phases if each.first_step <= loader.optimizer_step][-1]
    # The last digits of a loss depend on the number of ranks, and must not decide the rows.
    loader.set_weights({name: round(losses[name], 1) for name in phase.sources})


def save(folder, step, parts):
    if dist.get_rank() == 0:
        torch.save({name: part.state_dict() for name, part in parts.items()}, folder / "unfinished")
        (folder / "unfinished").replace(folder / f"{step:04}.pt")


def train(folder, batch_size, device):
    recipe, checkpoints = folder / "recipe.yaml", folder / "checkpoints"
    plan = cd.plan(recipe)
    loader = cd.load_recipe(recipe, batch_size=batch_size)
    held_out = cd.load_validation(recipe, batch_size=batch_size)

    torch.manual_seed(0)
    model = Model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if saved := max(checkpoints.glob("*.pt"), default=None):
        for name, state in torch.load(saved, device).items():
            parts[name].load_state_dict(state)
    say(f"From step {loader.optimizer_step} of {plan.steps}, on {loader.num_replicas} ranks.")

    shared, losses = DistributedDataParallel(model), cd.LossBySource(loader)
    for batch in loader:  # It sets the accumulation, so that a step has its phase's global_batch.
        batch = batch.to(device)
        token_losses = shared(batch)
        (token_losses.sum() / batch["num_items_in_batch"]).backward()
        losses.update(batch, token_losses)
        if not loader.ends_optimizer_step:
            continue
        optimizer.step()
        optimizer.zero_grad()
        done = loader.optimizer_step
        report(f"step {done - 1}", losses.compute())
        losses.reset()
        if done % STEER_EVERY == 0:
            report(f"validation {done - 1}", means := validate(model, held_out, device))
            steer(loader, plan, means)
            save(checkpoints, done, parts)  # The state remembers the weights.
    save(checkpoints, loader.optimizer_step, parts)
    say(f"\n{cd.plan(loader)}\n\n{loader.stats}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the data, the recipe and checkpoints")
    parser.add_argument("--batch-size", type=int, default=4, help="the most rows that fit a rank")
    args = parser.parse_args()

    device = start_ranks()
    if dist.get_rank() == 0 and not (args.folder / "recipe.yaml").exists():
        prepare(args.folder)
    dist.barrier()
    train(args.folder, args.batch_size, device)


if __name__ == "__main__":
    main()
    stop_ranks()
