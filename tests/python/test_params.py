"""The parameter service from Python: training on scikit-learn's digits, and what goes wrong."""

import contextlib
import multiprocessing.util
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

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


def on_servers(model, kind, trainer=None, **options):
    optimizer = optimizer_for(model, kind)
    trainer = trainer or params.join(timeout=PATIENCE)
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
    with on_servers(model, "adamw", staleness=2, overlap=True) as optimizer:
        reached = accuracy(train(model, optimizer, digits, range(MANY_STEPS), rank, 4), digits)
    return reached, rank or accuracy(train_alone(digits, "adamw", MANY_STEPS), digits)


def test_asynchronous_training_reaches_the_same_accuracy(two_hosts, digits):
    reached, (alone, *_) = zip(*two_hosts(train_asynchronously, digits), strict=True)
    print(f"accuracy: {reached} against {alone}")
    assert alone > 0.9 and min(reached) > alone - 0.02


def train_and_restore(rank, digits):
    model = network()
    trainer = params.join(timeout=PATIENCE)
    trainer.declare({"loss": torch.ones(1)})  # The job that restores has no such group.
    with on_servers(model, "adamw", trainer) as optimizer:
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


def end_without_closing(rank, ending):
    trainer = params.join(timeout=PATIENCE, host_pool="64MiB")
    ones, total = torch.ones(100_000), torch.zeros(100_000)
    trainer.declare({"w": ones}, "sum", staleness=1)
    if rank == 0:
        multiprocessing.util.Finalize(None, ending.touch, exitpriority=9)
        return None
    wait_until(ending.exists, "rank 0 to end")
    for _ in range(3):  # The second needs rank 0 to have left, and its server to have stayed.
        trainer.reduce({"w": ones}, {"w": total})
        trainer.wait()
    return total.unique().tolist()


def test_a_rank_of_multiprocessing_serves_the_others_to_the_end(tmp_path):
    assert launch(end_without_closing, 2, tmp_path / "ending") == [None, [3]]


def join_from_different_parents(rank, meeting):
    os.getppid = os.getpid
    with pytest.raises(TimeoutError, match=rf"trainer {1 - rank} was not found.*MASTER_PORT"):
        params.join(timeout=4, host_pool="64MiB")  # of which a new pool takes some
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    with params.join(timeout=PATIENCE, host_pool="64MiB") as trainer:
        trainer.declare({"w": torch.ones(1)})
    here = os.uname()
    os.uname = lambda: os.uname_result((here[0], f"node{rank}", *here[2:]))
    with pytest.raises(ValueError, match=r"on node0 and node1.*needs servers"):
        params.join(timeout=PATIENCE)


def test_ranks_meet_through_torch_distributed_or_are_told_how_to(tmp_path):
    launch(join_from_different_parents, 2, tmp_path / "meeting")


def test_threads_join_as_ranks_and_weight_decay_is_alike_at_any_staleness(client):
    def decay_to_rest(rank):
        """Each rests where the weight decay cancels the gradient."""
        with params.join(rank=rank, world_size=3, client=client, timeout=PATIENCE) as trainer:
            for staleness in 0, 1:
                w = {"w": torch.zeros(1)}
                group = trainer.declare(w, params.SGD(0.5, weight_decay=1), staleness=staleness)
                for _ in range(25):
                    trainer.reduce({"w": -torch.ones(1)}, w)
                    trainer.wait()
                group.forget()
                yield w["w"].item()

    with ThreadPoolExecutor(3) as pool:
        for weights in pool.map(list, map(decay_to_rest, range(3))):
            assert weights == pytest.approx([1, 1], abs=1e-4)


def partly_frozen(seed):
    model = network(seed)
    model[0].bias.requires_grad_(False)
    for name, values in {
        "large": torch.randn(1100, 1000).t(),
        "narrow": torch.randn(()).bfloat16(),
        "wide": torch.randn(5).double(),
        "quantized": torch.randint(-128, 128, (300,), dtype=torch.int8),
        "empty": torch.ones(0),
    }.items():
        model.register_parameter(name, torch.nn.Parameter(values, requires_grad=False))
    return model


def start_partly_frozen(rank):
    model = partly_frozen(rank)
    optimizer = torch.optim.SGD(model[0].parameters())
    trainer = params.join(timeout=PATIENCE, host_pool="64MiB")
    params.ServerOptimizer(model, optimizer, trainer).close()
    torch.testing.assert_close(model.state_dict(), partly_frozen(0).state_dict(), rtol=0, atol=0)


def test_parameters_that_are_not_stepped_start_from_rank_0_too():
    launch(start_partly_frozen, 2)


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


def raise_in_rank_1(rank):
    with pytest.raises((KeyError, tensorferry.Error)) as raised, params.join("ps") as trainer:
        trainer.declare({"w": torch.ones(4)}, staleness=1)
        if rank == 1:
            raise KeyError("bug")
        for _ in range(2):
            trainer.reduce({"w": torch.ones(4)})
            trainer.wait()
    return str(raised.value)


def raise_uncaught(socket):
    raise KeyError(params.join("ps", client=tensorferry.connect(socket)).rank)


def test_a_trainer_that_raises_fails_the_job_and_says_why(broker, client, serve, monkeypatch):
    server = serve(broker, "ps", "--once")
    told, _ = launch(raise_in_rank_1, 2, sockets=[broker.socket])
    assert told.startswith("trainer 1 (pid ") and told.endswith("gave up: KeyError: 'bug'")
    assert server.wait(PATIENCE) == 1 and told in server.stderr.read()

    with params.Server(client, "ps", threads=1) as server:
        child = multiprocessing.get_context("forkserver").Process(
            target=raise_uncaught, args=(broker.socket,)
        )
        child.start()
        with pytest.raises(tensorferry.Error, match="gave up: KeyError: 0"):
            server.wait(PATIENCE)
        child.join()

    monkeypatch.setenv("FERRY_PARAMS_SERVERS", "ps")
    with params.Server(client, "ps", threads=1) as server:
        with pytest.raises(SystemExit), params.Trainer(client):
            sys.exit(0)
        server.wait(PATIENCE)
    for start in "", "x":  # One of the two is cut inside a character.
        with params.Server(client, "ps", threads=1) as server:
            params.Trainer(client).abort(start + "%s\0\ud800" + "é" * 5000)
            with pytest.raises(tensorferry.Error, match=r"gave up: x?%s \?éé"):
                server.wait(PATIENCE)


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
                    optimizer = params.ServerOptimizer(model, optimizer, trainer, overlap=True)
                else:
                    model = in_ddp(model, trainer, meeting, gradient_as_bucket_view=way == "views")
                results[way] = train(model, optimizer, digits, range(STEPS), rank, 2)
        ones = torch.ones(5000, device="cuda")
        trainer.declare({"viewed": ones}, "sum")
        trainer.reduce({"viewed": ones}, {"viewed": None})
        trainer.wait()
        assert torch.cat([shard.div_(2) for shard in trainer.view("viewed")]).eq(1).all()
    return results


@pytest.mark.gpu
@pytest.mark.parametrize("servers_on", ["cpu", "cuda"])
def test_gpu_trainers_match_one_process(digits, servers_on, tmp_path):
    ranks = launch(train_on_the_gpu, 2, digits, servers_on, tmp_path / "meeting")
    for way in "hook", "views", "servers":
        assert_same_training([results[way] for results in ranks], ranks[0]["alone"])
