"""The real DeepSpeed on CPU ranks, alone or under Lightning or Accelerate, for torchrun."""

import contextlib
import os
import sys
from pathlib import Path

import deepspeed
import torch
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

import chunkdata as cd
from chunkdata.integrations import accelerate
from chunkdata.integrations.deepspeed import prepare_loader
from chunkdata.integrations.lightning import ChunkDataModule
from tests.integrations.lightning_job import Module, make_trainer
from tests.integrations.phases_job import phased, steer
from tests.integrations.training import RATE, finish_job, make_loader, make_model, recording
from tests.support.docs import blocks_of

# An epoch has 6 batches, so its second step is short.
ACCUMULATION = 4
STAGES = 0, 2


def config_of(stage):
    settings = {"zero_allow_untested_optimizer": True, "gradient_clipping": 0}
    return settings | {"zero_optimization": {"stage": stage, "reduce_bucket_size": 100_000}}


class OnCpu(DeepSpeedStrategy):
    setup_environment = DDPStrategy.setup_environment  # Its own asks for a GPU.

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()

    def _setup_model_and_optimizer(self, *objects):
        # DeepSpeed would take the device's index, which a CPU has not.
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "parallel_devices", self.parallel_devices)
            self.parallel_devices = [torch.device("cpu", 0)] * len(self.parallel_devices)
            return super()._setup_model_and_optimizer(*objects)


def with_lightning(folder, stage):
    module, strategy = Module(), OnCpu(config=config_of(stage))
    trainer = make_trainer(
        strategy=strategy, accumulate_grad_batches=ACCUMULATION, max_epochs=2, limit_val_batches=0
    )
    with recording(module.model) as run:
        trainer.fit(module, datamodule=ChunkDataModule(make_loader(folder)))
    run.notes["global step"] = trainer.global_step
    return run


def make_accelerator():
    PartialState(cpu=True)  # Left to itself, Accelerate joins no CPU ranks for DeepSpeed.
    sizes = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": ACCUMULATION}
    return Accelerator(deepspeed_plugin=DeepSpeedPlugin(config_of(2) | sizes))


def with_accelerate(accelerator, loader, epochs):
    llama = make_model()
    batches = accelerate.prepare_loader(accelerator, loader)
    model, optimizer = accelerator.prepare(llama, torch.optim.SGD(llama.parameters(), RATE))
    with recording(llama) as run:
        for _ in range(epochs):
            for batch in batches:
                with accelerator.accumulate(model):
                    accelerator.backward(model(**batch.for_model(model)).loss)
                    optimizer.step()
                    optimizer.zero_grad()
    run.notes["micro-batch"] = model.train_micro_batch_size_per_gpu()
    return run


def make_engine(stage=0, accumulation=ACCUMULATION, batch_size=2):
    llama = make_model()
    sizes = {
        "train_micro_batch_size_per_gpu": batch_size,
        "gradient_accumulation_steps": accumulation,
    }
    optimizer = torch.optim.SGD(llama.parameters(), RATE)
    return deepspeed.initialize(model=llama, optimizer=optimizer, config=config_of(stage) | sizes)[
        0
    ]


def with_engine(folder, stage=0, resume=None, **sizes):
    """Two epochs. Stage 0 saves after every batch, so also inside optimizer steps."""
    engine, loader, saved = make_engine(stage, **sizes), make_loader(folder), folder / f"{stage}"
    batches, losses = prepare_loader(engine, loader), [0]
    client_state = resume and engine.load_checkpoint(saved, f"batch-{resume}")[1]
    with recording(engine.module) as run:
        for _ in range(loader.epoch, 2):
            for batch in batches:
                share = engine.backward(engine(**batch.for_model(engine)).loss).detach()
                engine.step()
                torch.distributed.all_reduce(share)
                losses[-1] += share.item() / engine.dp_world_size
                losses += [0] * loader.ends_optimizer_step
                if not resume and (loader.ends_optimizer_step or not stage):
                    engine.save_checkpoint(saved, f"batch-{engine.micro_steps}", {"mine": 7})
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        run.weights = {name: value.clone() for name, value in engine.module.state_dict().items()}
    run.notes = {"losses": losses[:-1], "global step": engine.global_steps}
    run.notes["mine"] = client_state and client_state["mine"]
    return run


def in_phases(folder, stage, resume=False):
    engine, loader, saved = make_engine(stage, 1), phased(folder), folder / f"phases-{stage}"
    batches = prepare_loader(engine, loader)
    if resume:
        engine.load_checkpoint(saved)
    with recording(engine.module) as run:
        for batch in batches:
            engine.backward(engine(**batch.for_model(engine)).loss)
            engine.step()
            if loader.ends_optimizer_step and engine.global_steps == 2:
                steer(2, loader)
                engine.save_checkpoint(saved)
    run.notes["global step"] = engine.global_steps
    return run


def refusals(folder):
    def loaded_first(**options):
        engine = make_engine()
        engine.load_checkpoint(folder / "0")
        prepare_loader(engine, make_loader(folder), **options)

    def loading(saved, seed=0, weights_only=False, **options):
        engine, loader = make_engine(), make_loader(folder, seed=seed)
        prepare_loader(engine, loader, **options)
        engine.load_checkpoint(folder / saved, load_module_only=weights_only)
        assert loader.optimizer_step == 0 or options

    def refusal(action, *args, **options):
        try:
            action(*args, **options)
        except (cd.ChunkDataError, ValueError) as error:
            return str(error)

    make_engine().save_checkpoint(folder / "plain")
    force = {"force_override_state_dict": True}
    return {
        "before engine.load_checkpoint": (refusal(loaded_first), refusal(loaded_first, **force)),
        "does not hold": (refusal(loading, "plain"), refusal(loading, "plain", **force)),
        "seed": (refusal(loading, "0", 1), refusal(loading, "0", 1, weights_only=True)),
        "per_gpu=3": (
            refusal(prepare_loader, make_engine(batch_size=3), make_loader(folder)),
            None,
        ),
    }


def documented(folder):
    model = make_model()
    names = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), RATE)}
    snippet = next(text for _, text in blocks_of("docs/trainers.md") if "import deepspeed" in text)
    with contextlib.chdir(folder), recording(model) as run:
        exec(snippet, names | {"loader": make_loader(folder)})
    return run


def on_two(folder):
    results = {"accelerate": with_accelerate(make_accelerator(), make_loader(folder), 2)}
    results["accelerate in phases"] = with_accelerate(Accelerator(), phased(folder), 1)
    results |= {f"phases {stage}": in_phases(folder, stage) for stage in (0, 2)}
    results |= {stage: with_lightning(folder, stage) for stage in STAGES}
    results |= {f"engine {stage}": with_engine(folder, stage) for stage in (0, 2, 3)}
    results["documented"] = documented(folder)
    return results | {"resumed": with_engine(folder, 2, resume=4)}


def on_one(folder):
    results = {batch: with_engine(folder, 0, batch, accumulation=8) for batch in (4, 5, 6)}
    return results | {"phases": in_phases(folder, 0, resume=True), "refusals": refusals(folder)}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    finish_job(folder, (on_one if os.environ["WORLD_SIZE"] == "1" else on_two)(folder))
