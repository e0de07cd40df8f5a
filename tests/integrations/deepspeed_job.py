"""The real DeepSpeed on CPU ranks, under Lightning or Accelerate, for torchrun."""

import contextlib
import sys
from pathlib import Path

import torch
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

from chunkdata.integrations.accelerate import prepare_loader
from chunkdata.integrations.lightning import ChunkDataModule
from tests.integrations.lightning_job import Module, make_trainer
from tests.integrations.training import RATE, finish_job, make_loader, make_model, recording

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


def with_accelerate(folder):
    PartialState(cpu=True)  # Left to itself, Accelerate joins no CPU ranks for DeepSpeed.
    sizes = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": ACCUMULATION}
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(config_of(2) | sizes))
    llama = make_model()
    batches = prepare_loader(accelerator, make_loader(folder))
    model, optimizer = accelerator.prepare(llama, torch.optim.SGD(llama.parameters(), RATE))
    with recording(llama) as run:
        for _ in range(2):
            for batch in batches:
                with accelerator.accumulate(model):
                    accelerator.backward(model(**batch.for_model(model)).loss)
                    optimizer.step()
                    optimizer.zero_grad()
    run.notes["micro-batch"] = model.train_micro_batch_size_per_gpu()
    return run


def main(folder):
    results = {"accelerate": with_accelerate(folder)}
    results |= {stage: with_lightning(folder, stage) for stage in STAGES}
    finish_job(folder, results)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
