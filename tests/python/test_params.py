"""The parameter service from Python: training on scikit-learn's digits, and what goes wrong."""

import contextlib
import errno
import os
import signal
import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from brokers import wait_until
from driver import LOOPBACK_ONLY
from trainers import (
    PATIENCE,
    accuracy,
    in_ddp,
    launch,
    loss_of,
    network,
    optimizer_for,
    train,
    train_alone,
)

import tensorferry
from tensorferry import params

STEPS, MANY_STEPS = 20, 220
KINDS = "sgd", "nesterov", "adamw"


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


@pytest.fixture
def serve(spawn, tmp_path):
    """Starts `ferry params serve` on a broker."""

    def start(broker, name, *options):
        command = ["ferry", "params", "serve", name, "--threads", 2, "--checkpoints", tmp_path]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        server = spawn([*command, *options], env=broker.env, **pipes)
        assert "waiting for a job" in server.stdout.readline()
        return server

    return start


@pytest.fixture
def two_hosts(brokers, serve):
    """Two brokers with a server each, and a launch of four trainers that are spread over them."""
    hosts = brokers.cluster(2)
    servers = [serve(host, f"ps{index}") for index, host in enumerate(hosts)]
    sockets = [host.socket for host in hosts]

    def run(function, *arguments, **options):
        listed = {"FERRY_PARAMS_SERVERS": "ps0@b0,ps1@b1", "LOCAL_WORLD_SIZE": "2"}
        return launch(function, 4, *arguments, sockets=sockets, **listed, **options)

    run.hosts, run.servers = hosts, servers
    return run


# ---- Four trainers, two servers, two brokers ---------------------------------------------------


def on_servers(model, kind, **options):
    optimizer = optimizer_for(model, kind)
    trainer = params.join(timeout=PATIENCE)
    return contextlib.closing(
        params.ServerOptimizer(model, optimizer, trainer, slice_bytes=4096, **options)
    )


def train_on_sums(rank, digits):
    model = network()
    with params.join(timeout=PATIENCE) as trainer:
        trainer.declare(dict(model.named_parameters()), "sum", slice_bytes=4096)

        def exchange(*_):
            gradients = {name: p.grad.div_(4) for name, p in model.named_parameters()}
            trainer.push(gradients)
            trainer.wait()
            trainer.pull(gradients)
            trainer.wait()

        optimizer = optimizer_for(model, "sgd")
        optimizer.register_step_pre_hook(exchange)
        return train(model, optimizer, digits, range(STEPS), rank, 4)


def train_synchronously(rank, digits, meeting):
    results = {("sum", "sgd"): train_on_sums(rank, digits)}
    with params.join(timeout=PATIENCE) as trainer:
        model = in_ddp(network(), trainer, meeting)
        optimizer = optimizer_for(model, "adamw")
        results["hook", "adamw"] = train(model, optimizer, digits, range(STEPS), rank, 4)
    for kind in KINDS:
        model = network(seed=rank)  # Only rank 0's values count.
        with on_servers(model, kind, overlap=kind != "nesterov") as optimizer:
            results["servers", kind] = train(model, optimizer, digits, range(STEPS), rank, 4)
    return results, {kind: train_alone(digits, kind, STEPS) for kind in KINDS if rank == 0}


def test_each_synchronous_mode_matches_one_process(two_hosts, digits, tmp_path):
    ranks, (alone, *_) = zip(*two_hosts(train_synchronously, digits, tmp_path / "m"), strict=True)
    assert len(ranks[0]) == 5
    for way, kind in ranks[0]:
        assert_same_training([results[way, kind] for results in ranks], alone[kind])
    for host in two_hosts.hosts:
        assert host.stats()["peers"][0]["bytes_in"] > 5 * STEPS * 50_000
    for server in two_hosts.servers:
        server.terminate()
        assert (server.wait(PATIENCE), server.stderr.read()) == (0, "")
    for host in two_hosts.hosts:
        wait_until(lambda host=host: host.stats()["pools"][0]["used_bytes"] == 0, "an empty pool")


def train_asynchronously(rank, digits):
    model = network()
    with on_servers(model, "adamw", staleness=2) as optimizer:
        reached = accuracy(train(model, optimizer, digits, range(MANY_STEPS), rank, 4), digits)
    return reached, rank or accuracy(train_alone(digits, "adamw", MANY_STEPS), digits)


def test_asynchronous_training_reaches_the_same_accuracy(two_hosts, digits):
    reached, (alone, *_) = zip(*two_hosts(train_asynchronously, digits), strict=True)
    print(f"accuracy: {reached} against {alone}")
    assert alone > 0.9 and min(reached) > alone - 0.02


def train_and_restore(rank, digits):
    model = network()
    with on_servers(model, "adamw") as optimizer:
        train(model, optimizer, digits, range(5), rank, 4)
        optimizer.save("run")
        straight = train(model, optimizer, digits, range(5, 10), rank, 4)
    model = network(seed=1)
    with on_servers(model, "adamw") as optimizer:
        with pytest.raises(tensorferry.Error, match="no server has a checkpoint 'other'"):
            optimizer.restore("other")
        optimizer.restore("run")
        return straight, train(model, optimizer, digits, range(5, 10), rank, 4)


def test_a_new_job_continues_from_a_checkpoint_bit_for_bit(two_hosts, digits, tmp_path):
    from safetensors.torch import load_file

    for straight, restored in two_hosts(train_and_restore, digits):
        torch.testing.assert_close(restored, straight, rtol=0, atol=0)
    saved = [load_file(tmp_path / f"run.{index}-of-2.1.safetensors") for index in range(2)]
    state = saved[0] | saved[1]
    assert state["0.bias:step"] == 5 and state["0.bias:exp_avg"].shape == (96,)


def disagree(rank):
    with pytest.raises(ValueError) as raised:
        on_servers(network(width=96 + (rank == 3)), "sgd")
    return str(raised.value)


def test_trainers_that_disagree_on_a_shape_are_told_the_key(two_hosts):
    for sentence in two_hosts(disagree):
        assert "'0.weight' is float32[96, 64] on trainer 0 and float32[97, 64] on trainer 3" in (
            sentence
        )


def train_until_a_death(rank, digits, meeting, victim):
    """Rank 2 kills `victim`, or itself, when the step's first buckets have left."""
    model = network()
    wrapped = in_ddp(model, params.join(timeout=PATIENCE), meeting)
    optimizer = optimizer_for(model, "sgd")
    before = train(wrapped, optimizer, digits, range(3), rank, 4)
    dist.barrier()
    if rank == 2:
        model[0].bias.register_hook(lambda _: os.kill(victim or os.getpid(), signal.SIGKILL))
    with pytest.raises(tensorferry.Error) as raised:
        train(wrapped, optimizer, digits, range(3, 5), rank, 4)
    if not victim:
        torch.testing.assert_close(list(model.parameters()), before, rtol=0, atol=0)
    return str(raised.value)


def test_backward_names_a_dead_trainer_and_the_servers_go_on(two_hosts, digits, tmp_path):
    for sentence in two_hosts(train_until_a_death, digits, tmp_path / "m", None, dying=2):
        assert sentence.startswith("trainer 2 (pid ") and "has died" in sentence
    for server in two_hosts.servers:
        assert "trainer 2 (pid " in server.stderr.readline()
        assert "waiting for a job" in server.stdout.readline()


def test_backward_names_a_dead_server(two_hosts, digits, tmp_path):
    victim = two_hosts.servers[1].pid
    for sentence in two_hosts(train_until_a_death, digits, tmp_path / "m", victim):
        assert "parameter server 'ps1@b1' has died" in sentence


# ---- DDP on one host, with no server or broker started by hand ---------------------------------

DDP_OPTIONS = [
    {"gradient_as_bucket_view": True},
    {"static_graph": True},
    {"find_unused_parameters": True},
    {"find_unused_parameters": True, "skip_all_reduce_unused_params": True},
]


def train_every_way(rank, digits, meeting):
    """Each of DDP's habits, with the hook and with DDP's own all-reduce."""

    def run(trainer, options):
        model = network()
        if "find_unused_parameters" in options:
            model.idle = torch.nn.Parameter(torch.ones(5000))  # DDP puts it in the last bucket.
        model = in_ddp(model, trainer, meeting, **options)
        optimizer = optimizer_for(model, "sgd")
        train(model, optimizer, digits, range(3), rank, 2)
        with model.no_sync():
            loss_of(model, digits, 3, rank, 2).backward()
        loss_of(model, digits, 4, rank, 2).backward()
        optimizer.step()
        if "gradient_as_bucket_view" in options:
            with model.join():
                train(model, optimizer, digits, range(2 + 2 * rank), rank, 2)
        return [parameter.detach() for parameter in model.parameters()]

    with params.join(timeout=PATIENCE, host_pool="64MiB") as trainer:
        for options in DDP_OPTIONS:
            torch.testing.assert_close(run(trainer, options), run(None, options), msg=str(options))
        return trainer.client._socket


def test_the_hook_needs_no_setup_and_keeps_the_habits_of_ddp(digits, tmp_path):
    sockets = launch(train_every_way, 2, digits, tmp_path / "meeting")
    assert sockets[0] == sockets[1] and not os.path.exists(sockets[0])


def test_torchrun_runs_the_example(broker, root):
    if subprocess.run([*LOOPBACK_ONLY, "true"]).returncode:
        pytest.skip("needs a network namespace, as torchrun listens on every interface")
    command = [*LOOPBACK_ONLY, sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command.append(root / "client/python/examples/train_digits.py")
    output = subprocess.check_output(command, env=broker.env | {"GLOO_SOCKET_IFNAME": "lo"})
    assert float(output.split()[-1]) > 0.8


def outlive_rank_0(rank):
    trainer = params.join(timeout=PATIENCE, host_pool="64MiB")
    with pytest.raises(tensorferry.Error, match=r"trainer[ -]0"):
        trainer.declare({"w": torch.ones(4)})  # Rank 0 may die before this has its answer.
        if rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        trainer.reduce({"w": torch.ones(4)})
        trainer.wait()


def test_the_rank_that_ran_the_broker_is_named_when_it_dies():
    launch(outlive_rank_0, 2, dying=0)


# ---- One trainer -------------------------------------------------------------------------------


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


def test_wrong_calls_say_why_and_leave_the_job_unharmed(trainer):
    w = torch.ones(4)
    group = trainer.declare({"w": w})
    forgotten = trainer.declare({"gone": w}, params.AdamW())
    forgotten.forget()
    for call, sentence in [
        (lambda: trainer.declare({"w": w}), "declared twice"),
        (lambda: trainer.declare({"i": w.long()}), "servers take float32"),
        (lambda: trainer.declare({"v": w}, "mean"), "a rule is"),
        (lambda: trainer.declare({"v": w}, params.SGD(-1)), "learning_rate is -1"),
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


def misuse_the_optimizer(rank, digits):
    model = network()
    with pytest.raises(ValueError, match="not RMSprop: use ddp_hook"):
        params.ServerOptimizer(model, torch.optim.RMSprop(model.parameters()))
    with pytest.raises(ValueError, match="do not support amsgrad"):
        params.ServerOptimizer(model, torch.optim.AdamW(model.parameters(), amsgrad=True))
    with on_servers(model, "sgd") as optimizer:
        loss_of(model, digits, 0).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        with pytest.raises(ValueError, match=r"changed after it had left.*overlap=False"):
            optimizer.step()
        losses = [loss_of(model, digits, step) for step in range(2)]
        losses[0].backward()
        with pytest.raises(ValueError, match=r"second gradient.*overlap=False"):
            losses[1].backward()
    loss_of(model, digits, 0).backward()  # The model is its own again.


def test_the_optimizer_refuses_what_it_would_get_wrong(broker, digits):
    launch(misuse_the_optimizer, 1, digits, sockets=[broker.socket])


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

        trainers[1].reduce({"w": values[1]})
        for trainer, result in zip(trainers, values, strict=True):
            trainer.wait()
            assert result.tolist() == [2] * 4
        for trainer in trainers:
            trainer.close()
        server.wait(PATIENCE)


def test_a_launch_that_cannot_work_says_what_to_do(broker, monkeypatch):
    with pytest.raises(TimeoutError, match="is `ferry params serve absent` running"):
        params.join("absent", timeout=0.1)
    with pytest.raises(ValueError, match="rank 2 is not among 2 trainers"):
        params.join(rank=2, world_size=2)
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    with pytest.raises(ValueError, match="a job on several hosts needs servers"):
        params.join()
    monkeypatch.setenv("RANK", "first")
    with pytest.raises(ValueError, match=r"\$RANK is 'first'"):
        params.join()


# ---- The command -------------------------------------------------------------------------------


def test_serve_once_ends_with_its_job(broker, serve):
    server = serve(broker, "ps", "--once")
    taken = broker.ferry("params", "serve", "ps")
    assert taken.returncode == 1 and "choose another name" in taken.stderr
    params.join("ps", timeout=PATIENCE).close()
    assert server.wait(PATIENCE) == 0

    server = serve(broker, "ps", "--once")
    with pytest.raises(TimeoutError):
        params.join("ps", rank=0, world_size=2, timeout=1)
    assert server.wait(PATIENCE) == 1 and "trainer 0" in server.stderr.read()


@pytest.mark.parametrize(
    ("arguments", "status", "sentence"),
    [
        (["start", "ps"], 2, "ferry params serve NAME"),
        (["serve", "a/b"], 2, "cannot name a server"),
        (["serve", "ps", "--threads", "0"], 2, "threads"),
        (["serve", "ps", "--device", "cuda:0"], 1, "GPU"),
    ],
)
def test_serve_refuses_a_wrong_call(broker, arguments, status, sentence):
    result = broker.ferry("params", *arguments)
    assert result.returncode == status and sentence in result.stderr


@pytest.mark.full
def test_the_training_benchmark_runs_on_the_cpu(root):
    command = [sys.executable, root / "tools/bench/train_bench.py", "train-rehearsal"]
    assert subprocess.check_output(command, text=True).count('{"case"') == 4


# ---- On a GPU ----------------------------------------------------------------------------------


def train_on_the_gpu(rank, digits, servers_on, meeting):
    def delay(gradient):
        """Whatever ignores the stream now runs before the gradients exist."""
        torch.cuda._sleep(5_000_000 * (1 + rank))

    results = {"alone": train_alone(digits, "sgd", STEPS, "cuda")}
    torch.cuda.synchronize()
    with params.join(device=servers_on, host_pool="256MiB", timeout=20) as trainer:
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
