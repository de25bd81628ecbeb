"""The parameter service's Python calls, on one trainer: layouts, views, waits and mistakes."""

import contextlib
import errno
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from brokers import wait_until
from trainers import (
    PATIENCE,
    launch,
    network,
)

import tensorferry
from tensorferry import params
from tensorferry.params import _launch, _library


@pytest.fixture
def trainer(client):
    with params.join(client=client, timeout=PATIENCE) as joined:
        yield joined


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_tensors_of_any_layout_are_stepped_in_float32(trainer, dtype):
    keys = {
        "strided": torch.ones(2, 3, 4, 5, dtype=dtype).to(memory_format=torch.channels_last),
        "scalar": torch.ones((), dtype=dtype),
        "empty": torch.ones(0, 3, dtype=dtype),
        "ünïcode/1": trainer.client.empty(7, dtype).fill_(1),
    }
    gradients = {k: torch.arange(t.numel()).view(t.shape).to(dtype) for k, t in keys.items()}
    trainer.declare(keys, params.SGD(lr=2**-14))  # Most steps are lost if they are rounded.
    for _ in range(16):
        trainer.reduce(gradients, keys)
        trainer.wait()
    expected = {key: (1 - 2**-10 * tensor.float()).to(dtype) for key, tensor in gradients.items()}
    torch.testing.assert_close(keys, expected, rtol=0, atol=0)


def test_a_view_stays_mapped_after_its_client_is_closed(broker):
    with params.join(timeout=PATIENCE) as trainer:
        values = torch.arange(5000.0)
        trainer.declare({"w": values}, slice_bytes=4096)
        trainer.reduce({"w": values}, {"w": None})
        trainer.wait()
        shards = trainer.view("w")
        assert len(shards) == 5
    assert torch.equal(torch.cat(shards), values)
    del shards
    wait_until(lambda: broker.stats()["pools"][0]["used_bytes"] == 0, "an empty pool")


def test_a_write_to_a_view_stays_in_this_process(trainer):
    keys = {"a": torch.arange(3000.0), "b": torch.ones(4)}
    trainer.declare(keys, params.SGD(1), slice_bytes=4096)
    stale = []
    for _ in range(2):  # The second pull finds the servers' parameters as they were.
        trainer.pull(dict.fromkeys(keys))
        trainer.wait()
        for key, values in keys.items():
            stale += [shard.div_(2) for shard in trainer.view(key)]
            assert torch.equal(torch.cat(trainer.view(key)), values / 2)
    trainer.close()
    assert all(shard.fill_(1).all() for shard in stale)


def test_wrong_calls_say_why_and_leave_the_job_unharmed(trainer):
    w = torch.ones(4)
    group = trainer.declare({"w": w})
    forgotten = trainer.declare({"gone": w}, params.AdamW())
    forgotten.forget()
    for call, sentence in [
        (lambda: trainer.declare({"w": w}), "declared twice"),
        (lambda: trainer.declare({"i": w.long()}), "servers take float32"),
        (lambda: trainer.declare({"v": w}, "mean"), "a rule is"),
        (lambda: trainer.declare({"v": w}, params.SGD(-1)), r"\(lr\) is -1"),
        (lambda: trainer.declare({"v": w}, staleness=-1), "staleness must be"),
        (lambda: trainer.declare({"v\0": w}), "is no name"),
        (lambda: trainer.declare({}), "a group has 1 to"),
        (lambda: trainer.push({"v": w}), "there is no key 'v'"),
        (lambda: trainer.push({"w": w[:3]}), r"declared as float32\[4\], but is given float32\[3"),
        (lambda: trainer.push({"w": w.to_sparse()}), "dense torch tensor"),
        (lambda: trainer.push({"w": w.to("meta")}), "is no device"),
        (lambda: trainer.pull({"w": w}), "push it first"),
        (lambda: trainer.reduce({"w": w}, {"v": w}), "among both"),
        (lambda: trainer.view("w"), "has no view"),
        (lambda: trainer.save("run"), "own no parameters"),
        (lambda: group.tune(params.SGD(1)), "cannot change"),
        (forgotten.forget, "has been forgotten"),
    ]:
        with pytest.raises(tensorferry.Error, match=sentence):
            call()
    result = torch.zeros(4)
    trainer.reduce({"w": w}, {"w": result})
    trainer.wait()
    assert torch.equal(result, w)
    trainer.close()
    with pytest.raises(tensorferry.Error, match="has left its job"):
        trainer.wait()


@contextlib.contextmanager
def one_weight(**options):
    model = torch.nn.Linear(1, 1)
    model.weight.data.fill_(1)
    model.bias.requires_grad_(False)
    optimizer = params.ServerOptimizer(model, torch.optim.SGD(model.parameters(), 0.1), **options)
    with contextlib.closing(optimizer):
        yield model, optimizer


def backward(model, factor=1.0):
    (model(torch.ones(1)) * factor).backward()


def step_after(change):
    def habit(model, optimizer):
        optimizer.zero_grad()
        backward(model)
        change(model, optimizer)
        optimizer.step()

    return habit


def scale(model, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(torch.ones(1))).backward()
    scaler.step(optimizer)


def skip(model, optimizer):
    backward(model, torch.nan)
    optimizer.zero_grad()


step_plainly = step_after(lambda *_: None)

# The weight after each, and what overlap=True says of it, where it can tell.
HABITS = {
    scale: (0.9, "GradScaler"),
    skip: (1, "zero_grad"),
    step_after(lambda m, _: backward(m)): (0.8, "second gradient"),
    step_after(lambda m, _: m.weight.grad.clamp_(max=0.1)): (0.99, "'weight' was changed"),
    step_after(lambda m, _: m.weight.grad.data.clamp_(max=0.1)): (0.99, None),
    step_after(lambda m, _: setattr(m.weight, "grad", m.weight.grad / 10)): (0.99, "was changed"),
    step_after(lambda _, o: o.param_groups[0].update(lr=0.01)): (0.99, "settings were changed"),
}


def misuse_the_optimizer(rank, folder):
    os.chdir(folder)
    model = network()
    with pytest.raises(ValueError, match="not RMSprop: use ddp_hook"):
        params.ServerOptimizer(model, torch.optim.RMSprop(model.parameters()))
    with pytest.raises(ValueError, match="do not support amsgrad"):
        params.ServerOptimizer(model, torch.optim.AdamW(model.parameters(), amsgrad=True))

    for habit, (expected, refusal) in HABITS.items():
        with one_weight() as (model, optimizer):
            habit(model, optimizer)
            assert model.weight.item() == pytest.approx(expected), habit
        if refusal:
            refused = pytest.raises(ValueError, match=f"{refusal}.*overlap=False")
            with one_weight(overlap=True) as (model, optimizer), refused:
                habit(model, optimizer)
            backward(model)  # The model is its own again.

    for overlap in False, True:
        with one_weight(overlap=overlap) as (model, optimizer):
            optimizer.save("run")
            model.load_state_dict({"weight": torch.full((1, 1), 5.0)}, strict=False)
            with pytest.raises(ValueError, match=r"'weight' was changed here.*restore"):
                step_plainly(model, optimizer)
            optimizer.restore("run")
            step_plainly(model, optimizer)
            assert model.weight.item() == pytest.approx(0.9)
            model.bias.requires_grad_(True)
            with pytest.raises(ValueError, match="'bias' has a gradient, but was frozen"):
                step_plainly(model, optimizer)


def test_the_optimizer_follows_a_training_loop_or_refuses_it(broker, tmp_path):
    launch(misuse_the_optimizer, 1, tmp_path, sockets=[broker.socket])


def test_closing_a_server_lets_its_waiters_out_first(client, monkeypatch):
    inside, at_close = [], []
    wait, close = _library.server_wait, _library.server_close

    def counted_wait(*arguments):
        inside.append(None)
        status = wait(*arguments)
        inside.pop()
        return status

    monkeypatch.setattr(_library, "server_wait", counted_wait)
    monkeypatch.setattr(
        _library, "server_close", lambda s: (at_close.append(len(inside)), close(s))
    )
    with ThreadPoolExecutor(2) as pool:
        with params.Server(client, "ps", threads=1) as server:
            waits = [pool.submit(server.wait) for _ in range(2)]
            wait_until(lambda: len(inside) == 2, "both waits to begin")
        assert [each.exception().errno for each in waits] == [errno.EBADF] * 2
    assert at_close == [0]


def test_a_wait_names_the_late_trainer_and_can_be_interrupted(client):
    trainers = [None, None]

    def enter(rank):
        trainers[rank] = params.Trainer(client, "ps", rank, 2, PATIENCE)
        trainers[rank].declare({"w": torch.ones(4)})

    def interrupt():
        wait_until(lambda: trainers[0]._calls, "the wait to begin")
        try:
            trainers[0].close()
        except tensorferry.Error as error:
            refusals.append(error.errno)
        os.kill(os.getpid(), signal.SIGINT)

    with params.Server(client, "ps", threads=1) as server:
        other = threading.Thread(target=enter, args=(1,))
        other.start()
        enter(0)
        other.join()
        values, refusals = [torch.full((4,), 1.0), torch.full((4,), 3.0)], []
        trainers[0].reduce({"w": values[0]})

        def names_trainer_1():  # On a loaded machine the server may be too slow to say.
            with pytest.raises(TimeoutError, match="key 'w'") as raised:
                trainers[0].wait(timeout=0.05)
            return "waiting for trainer 1 (pid" in str(raised.value)

        wait_until(names_trainer_1, "a timeout that names trainer 1")
        former = signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            trainers[0].wait()
        signal.signal(signal.SIGINT, former)
        assert refusals == [errno.EBUSY]

        trainers[0].timeout = 0
        with pytest.raises(TimeoutError):
            trainers[0].wait()
        late = threading.Timer(0.1, trainers[1].reduce, [{"w": values[1]}])
        late.start()
        trainers[0].wait(timeout=None)
        late.join()
        trainers[0].timeout = PATIENCE
        for trainer, result in zip(trainers, values, strict=True):
            trainer.wait()
            assert result.tolist() == [2] * 4
        for trainer in trainers:
            trainer.close()
        server.wait(PATIENCE)


def test_a_launch_that_cannot_work_says_what_to_do(broker, monkeypatch):
    with pytest.raises(TimeoutError, match="is `ferry params serve absent` running"):
        params.join("absent", timeout=0.1)
    with tensorferry.connect() as client, pytest.raises(ValueError, match="FERRY_PARAMS_SERVERS"):
        params.Trainer(client)
    with pytest.raises(ValueError, match="rank 2 is not among 2 trainers"):
        params.join(rank=2, world_size=2)
    monkeypatch.setattr(_launch, "_SILENCE_SECONDS", 0)
    with pytest.warns(match="still waiting for the other ranks"), pytest.raises(TimeoutError):
        params.join(rank=0, world_size=2, timeout=0.3)
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    with pytest.raises(ValueError, match="a job on several hosts needs servers"):
        params.join()
    monkeypatch.setenv("RANK", "first")
    with pytest.raises(ValueError, match=r"\$RANK is 'first'"):
        params.join()
