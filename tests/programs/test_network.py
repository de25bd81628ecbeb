"""Brokers on hosts of their own: partitions, firewalls, slow links, rails and relays."""

import contextlib
import errno
import re
import time

import pytest
from brokers import wait_until
from network import MIB, PORT, holds, make_hosts, pattern, peer, used_bytes

import tensorferry

SOON = 60
QUICK = "peer_timeout = 1500ms\n"
ROOMY = "[pool.host]\nsize = 256MiB\n"


@pytest.fixture
def hosts(brokers, spawn):
    """hosts(count, ...) gives namespaces that each have a `.broker` and a `.client`."""
    with contextlib.ExitStack() as clients:

        def make(count, **options):
            made = make_hosts(brokers, spawn, count, **options)
            for host in made:
                host.client = clients.enter_context(tensorferry.connect(host.broker.socket))
            return made

        yield make


def test_a_partition_is_reported_frees_memory_spares_others_and_heals(hosts):
    near, far, bystander = hosts(3, fabric=QUICK, ini=ROOMY)
    receiver = far.client.receiver("mailbox/box")
    sender = near.client.sender("mailbox/box@h1", timeout=SOON)
    other_receiver = bystander.client.receiver("mailbox/box")
    other_sender = near.client.sender("mailbox/box@h2", timeout=SOON)
    near.throttle("100mbit")
    sender.send({"data": pattern(96 * MIB)}, SOON)
    wait_until(lambda: peer(far.client, "h0")["bytes_in"] > MIB, "the transfer to begin")

    far.drop()
    with pytest.raises(tensorferry.Error, match="h1") as failure:
        sender.flush(SOON)
        sender.request({}, SOON)
    assert failure.value.errno == errno.EHOSTDOWN
    assert "nothing was heard" in near.broker.log
    for host in near, far:
        wait_until(lambda host=host: used_bytes(host.client) < 32 * MIB, "the memory to return")
    other_sender.send({"data": pattern(MIB, 1)}, SOON)
    assert holds(other_receiver.recv(SOON), MIB, 1)
    assert peer(near.client, "h1")["state"] == "down"

    far.heal()
    sender.send({"data": pattern(MIB, 2)}, SOON)
    assert holds(next_whole(receiver), MIB, 2)


def test_a_source_that_is_killed_during_a_pull_delivers_nothing(hosts):
    source, sink = hosts(2)
    receiver = sink.client.receiver("queue/work", prefetch=1)
    sender = source.client.sender("queue/work@h1", timeout=SOON)
    source.throttle("40mbit")
    sender.send({"data": pattern(32 * MIB)}, SOON)
    wait_until(lambda: peer(sink.client, "h0")["bytes_in"] > MIB, "the transfer to begin")
    source.broker.kill()
    with pytest.raises(tensorferry.Error, match="h0") as failure:
        receiver.recv(SOON)
    assert failure.value.errno == errno.ENOLINK
    wait_until(lambda: used_bytes(sink.client) < MIB, "the memory to return")


def next_whole(receiver):
    """The next message, past the report of one that was lost."""
    try:
        return receiver.recv(SOON)
    except tensorferry.Error as error:
        if error.errno != errno.ENOLINK:
            raise
    return receiver.recv(SOON)


def test_a_firewall_needs_only_the_fixed_ports_in_one_direction(hosts):
    near, far = hosts(2, fabric="data_ports = 7500-7507\n")
    near.drop("tcp flags == syn")
    far.drop(f"tcp flags == syn tcp dport != {{ {PORT}, 7500-7507 }}")
    receiver = far.client.receiver("mailbox/box")
    near.client.sender("mailbox/box@h1", timeout=SOON).send({"data": pattern(8 * MIB)}, SOON)
    assert holds(receiver.recv(SOON), 8 * MIB)
    assert peer(near.client, "h1")["nics"] == ["rail0"]
    assert peer(near.client, "h1")["is_configured"]


def test_one_port_serves_ipv4_and_ipv6(hosts):
    far, old, new = hosts(3, listen="[::]")
    for number, host in enumerate([far, old, new], 1):
        host.run(f"ip addr add fd77::{number}/64 dev rail0 nodad")
    receiver = far.client.receiver("mailbox/box")
    for host, address in (old, "10.77.0.1"), (new, "[fd77::1]"):
        sender = host.client.sender(f"mailbox/box@{address}:{PORT}", timeout=SOON)
        sender.send({"data": pattern(MIB)}, SOON)
        assert holds(receiver.recv(SOON), MIB)


@pytest.mark.parametrize("packets", ["", "meta length gt 1000"], ids=["all", "large"])
def test_closed_data_ports_or_a_wrong_mtu_are_named_as_the_cause(hosts, packets):
    near, far = hosts(2, fabric=QUICK)
    far.drop(f"tcp dport != {PORT} {packets}")

    def error():
        with pytest.raises((tensorferry.Error, TimeoutError)):
            near.client.ping("h1", 0.5)
        return peer(near.client, "h1")["last_error"]

    assert re.search("fabric.data_ports.*MTU", wait_until(error, "the dial to fail"))


def test_a_peer_that_fills_the_wire_for_many_timeouts_stays_up_and_answers(hosts):
    near, far = hosts(2, fabric=QUICK, ini=ROOMY)
    receiver = far.client.receiver("mailbox/bulk")
    small_receiver = far.client.receiver("mailbox/small")
    sender = near.client.sender("mailbox/bulk@h1", timeout=SOON)
    small_sender = near.client.sender("mailbox/small@h1", timeout=SOON)
    near.throttle("200mbit")
    began = time.monotonic()
    sender.send({"data": pattern(96 * MIB)}, SOON)
    wait_until(lambda: peer(far.client, "h0")["bytes_in"] > MIB, "the transfer to begin")
    for size in 1024, MIB // 2:
        small_sender.send({"data": pattern(size)}, SOON)
        assert holds(small_receiver.recv(SOON), size)
    assert peer(far.client, "h0")["bytes_in"] < 96 * MIB, "they waited for the bulk"
    assert holds(receiver.recv(SOON), 96 * MIB)
    assert time.monotonic() - began > 3
    assert "is down" not in near.broker.log + far.broker.log
    assert peer(far.client, "h0")["rail_failures"] == 0


@pytest.mark.parametrize("threads", ["no", "yes"])
def test_two_nics_share_the_bytes_and_one_finishes_alone(hosts, threads):
    fabric = f"{QUICK}nics = rail0, rail1\nthreads = {threads}\n"
    near, far = hosts(2, fabric=fabric, rails=2, ini=ROOMY)
    receiver = far.client.receiver("mailbox/box")
    sender = near.client.sender("mailbox/box@h1", timeout=SOON)
    wait_until(lambda: peer(far.client, "h0")["rails_up"] == 2, "both rails")
    assert peer(far.client, "h0")["nics"] == ["rail0", "rail1"]
    sender.send({"data": pattern(32 * MIB)}, SOON)
    assert holds(receiver.recv(SOON), 32 * MIB)
    assert min(near.sent_bytes(0), near.sent_bytes(1)) >= 4 * MIB

    # Rail 0 also carries the small messages. Only the control connection is spared.
    far.drop(f"iifname rail0 tcp dport != {PORT}")
    sender.send({"data": pattern(32 * MIB, 1)}, SOON)
    assert holds(receiver.recv(SOON), 32 * MIB, 1)
    assert "rail 0 to h0 failed on NIC rail0" in far.broker.log
    assert "small messages to h0 now go through NIC rail1" in far.broker.log
    assert "is down" not in far.broker.log
    far.heal()
    wait_until(lambda: peer(far.client, "h0")["rails_up"] == 2, "the rail to return")


def test_a_rail_that_loses_large_packets_is_left_out(hosts):
    near, far = hosts(2, fabric=f"{QUICK}nics = rail0, rail1\n", rails=2)
    far.drop("iifname rail1 meta length gt 1000")
    receiver = far.client.receiver("mailbox/box")
    sender = near.client.sender("mailbox/box@h1", timeout=SOON)
    wait_until(lambda: re.search("rail 1 to h0 failed.*MTU", far.broker.log), "the rail to fail")
    for seed in range(3):
        sender.send({"data": pattern(8 * MIB, seed)}, SOON)
        assert holds(receiver.recv(SOON), 8 * MIB, seed)
    assert peer(far.client, "h0")["rails_up"] == 1
    assert "works again" not in far.broker.log


def test_a_host_that_lacks_the_first_nic_is_met_on_the_second(hosts):
    near, far = hosts(2, fabric="nics = rail0, rail1\n", rails=2)
    far.broker.stop()
    far.broker.config.write_text(far.broker.config.read_text().replace("rail0, ", ""))
    far.broker.start()
    near.drop(f"ip daddr 10.77.0.1 tcp dport != {PORT}")
    with tensorferry.connect(far.broker.socket) as client:
        sender = client.sender("mailbox/box@h0", timeout=SOON)
        receiver = near.client.receiver("mailbox/box")
        sender.send({"data": pattern(8 * MIB)}, SOON)
        assert holds(receiver.recv(SOON), 8 * MIB)
    assert far.sent_bytes(1) > 8 * MIB


def test_with_three_hosts_the_payload_crosses_the_network_once(hosts):
    source, home, sink = hosts(3)
    receiver = sink.client.receiver("queue/work@h1", timeout=SOON)
    source.client.sender("queue/work@h1", timeout=SOON).send({"data": pattern(16 * MIB)}, SOON)
    assert holds(receiver.recv(SOON), 16 * MIB)
    assert 16 * MIB < source.sent_bytes() < 18 * MIB
    assert home.sent_bytes() < MIB
    assert peer(home.client, "h0")["bytes_in"] < MIB


def test_eight_subscribing_hosts_cost_the_publisher_at_most_twice_the_bytes(hosts):
    publisher, *others = hosts(9)
    receivers = [
        host.client.receiver("topic/weights@h0", prefetch=1, timeout=SOON) for host in others
    ]
    publisher.client.sender("topic/weights").send({"data": pattern(16 * MIB)}, SOON)
    for receiver in receivers:
        assert holds(receiver.recv(SOON), 16 * MIB)
    payload = sum(entry["bytes_out"] for entry in publisher.client.stats()["peers"])
    assert 16 * MIB <= payload <= publisher.sent_bytes() <= 32 * MIB


def test_killing_a_relay_only_slows_a_version_down(hosts):
    publisher, *others = hosts(6)
    receivers = {
        host: host.client.receiver("topic/weights@h0", prefetch=1, timeout=SOON) for host in others
    }
    for host in others:
        host.throttle("40mbit")
    publisher.client.sender("topic/weights").send({"data": pattern(16 * MIB)}, SOON)
    relay = wait_until(
        lambda: next((host for host in others if host.sent_bytes() > MIB), None), "a relay"
    )
    relay.broker.kill()
    assert relay.sent_bytes() < 16 * MIB
    for host in others:
        host.run("tc qdisc delete dev rail0 root")
    for host, receiver in receivers.items():
        assert host is relay or holds(receiver.recv(SOON), 16 * MIB)
