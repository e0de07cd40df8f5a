"""Fit a line with DDP, from a reader of your own.

torchrun --nproc-per-node=2 examples/custom_reader.py
"""

import torch
import torch.distributed as dist
from common import say, start_ranks, stop_ranks
from torch.nn.parallel import DistributedDataParallel

import chunkdata as cd


class LineReader(cd.ChunkDataReader):
    """Points of y = 3x + 1, in chunks of unequal size. Yours might query a database."""

    sizes = (200, 3, 0, 97, 21)

    def __len__(self):
        return len(self.sizes)

    def __call__(self, index):
        # A chunk must hold the same samples whenever it is read, or a resume could not be exact.
        points = torch.randn(self.sizes[index], 1, generator=torch.Generator().manual_seed(index))
        return [{"x": x, "y": 3 * x + 1} for x in points]


def main():
    device = start_ranks()
    reader = LineReader()
    sampler = cd.DistributedChunkSampler(
        dist.get_world_size(), dist.get_rank(), num_chunks=len(reader), shuffle=True
    )
    loader = cd.ChunkLoader(cd.ChunkDataset(sampler, reader), batch_size=8)
    line = torch.nn.Linear(1, 1).to(device)
    model = DistributedDataParallel(line)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    for epoch in range(3):
        loader.dataset.reset(epoch)
        for batch in loader:
            if batch:
                prediction = model(batch["x"].to(device))
                loss = torch.nn.functional.mse_loss(prediction, batch["y"].to(device))
            else:
                # The last step has fewer samples than ranks. The others wait for this rank's
                # gradient, so it must still go forward and backward, with a loss of zero.
                loss = 0 * model(torch.zeros(1, 1, device=device)).sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    say(f"y = {line.weight.item():.2f}x + {line.bias.item():.2f}, from {loader.stats.rows} samples")


if __name__ == "__main__":
    main()
    stop_ranks()
