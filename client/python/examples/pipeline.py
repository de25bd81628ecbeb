"""Preprocessing workers feed a trainer through a queue: python pipeline.py"""

import multiprocessing

import numpy
import torch
from torch.utils.data import DataLoader

import tensorferry
from tensorferry.torch import ChannelDataset

WORKERS, BATCHES_EACH, BATCH, SIDE = 2, 40, 32, 16


def preprocess(seed: int) -> None:
    """Make noisy images that are brighter in one of their four quarters."""
    random = numpy.random.default_rng(seed)
    with tensorferry.connect() as client:
        # The queue holds 8 batches, so workers wait for a slow trainer. It ends when all finish.
        sender = client.sender("queue/batches", max_messages=8, senders=WORKERS)
        for _ in range(BATCHES_EACH):
            draft = client.draft(
                {"images": ((BATCH, SIDE, SIDE), "float32"), "labels": (BATCH, "int64")}
            )
            batch = draft.numpy()  # Written in the pool, and never copied.
            batch["labels"][:] = random.integers(4, size=BATCH)
            random.standard_normal(dtype=numpy.float32, out=batch["images"])
            quarters = batch["images"].reshape(BATCH, 2, SIDE // 2, 2, SIDE // 2)
            quarters[numpy.arange(BATCH), batch["labels"] // 2, :, batch["labels"] % 2] += 0.5
            sender.send(draft)
        sender.finish()


def train() -> None:
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(SIDE * SIDE, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    accuracies = []
    for batch in DataLoader(ChannelDataset("queue/batches", timeout=120), batch_size=None):
        logits = model(batch["images"])
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, batch["labels"]).backward()
        optimizer.step()
        accuracies.append((logits.argmax(1) == batch["labels"]).float().mean().item())
    accuracy = numpy.mean(accuracies[-10:])
    print(f"trained on {len(accuracies)} batches, to an accuracy of {accuracy:.2f}")


if __name__ == "__main__":
    with tensorferry.local_broker("64MiB"):
        workers = [
            multiprocessing.Process(target=preprocess, args=(seed,), daemon=True)
            for seed in range(WORKERS)
        ]
        for worker in workers:
            worker.start()
        train()
        for worker in workers:
            worker.join()
