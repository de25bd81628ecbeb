"""The parameter service from Python: training on scikit-learn's digits, and what goes wrong."""

import pytest
import torch
from trainers import in_ddp, launch, network, optimizer_for, train, train_alone

from tensorferry import params

STEPS = 20


@pytest.fixture(scope="module")
def digits():
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    images, labels = (
        torch.tensor(images / 16, dtype=torch.float32)[order],
        torch.tensor(labels)[order],
    )
    return {
        "images": images[:1408],
        "labels": labels[:1408],
        "test_images": images[1408:],
        "test_labels": labels[1408:],
    }


def assert_same_training(ranks, alone):
    """All ranks hold the same bits, and those are one process's within rounding."""
    for parameters in ranks:
        torch.testing.assert_close(parameters, ranks[0], rtol=0, atol=0)
    torch.testing.assert_close(ranks[0], alone, rtol=1e-4, atol=1e-5)


def train_on_the_gpu(rank, digits, servers_on, meeting):
    def delay(gradient):
        """Whatever ignores the stream now runs before the gradients exist."""
        torch.cuda._sleep(5_000_000 * (1 + rank))

    results = {"alone": train_alone(digits, "sgd", STEPS, "cuda")}
    torch.cuda.synchronize()
    with params.join(device=servers_on, pool="256MiB", timeout=20) as trainer:
        for way, stream in ("hook", None), ("views", torch.cuda.Stream()), ("servers", None):
            with torch.cuda.stream(stream):
                model = network(device="cuda")
                model[-1].weight.register_hook(delay)
                optimizer = optimizer_for(model, "sgd")
                if way == "servers":
                    optimizer = params.ServerOptimizer(model, optimizer, trainer)
                else:
                    model = in_ddp(model, trainer, meeting, gradient_as_bucket_view=way == "views")
                results[way] = train(model, optimizer, digits, range(STEPS), rank, 2)
    return results


@pytest.mark.gpu
@pytest.mark.parametrize("servers_on", ["cpu", "cuda"])
def test_gpu_trainers_match_one_process(digits, servers_on, tmp_path):
    ranks = launch(train_on_the_gpu, 2, digits, servers_on, tmp_path / "meeting")
    for way in "hook", "views", "servers":
        assert_same_training([results[way] for results in ranks], ranks[0]["alone"])
