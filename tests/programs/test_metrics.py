"""The report, /metrics, and the alerts and dashboard that are built on them."""

import contextlib
import json
import re
import shutil
import socket
import subprocess
import time
import urllib.parse

import pytest
from bare import MIB, PATIENCE, assert_carries, ferry, get, metrics_url, stats, write_model
from brokers import SMALL_POOL, wait_until

WATCHED = f"{SMALL_POOL}[metrics]\nlisten = 127.0.0.1:0\nchannels = queue/*, queue/kept, queue/*\n"
needs_prometheus = pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus")


def scrape(broker):
    status, text = get(f"{metrics_url(broker)}/metrics")
    assert status == 200
    samples = [line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#")]
    assert len(samples) == len(dict(samples))
    return {series: float(value) for series, value in samples}


def pass_through_mailbox(broker, spawn, model):
    output = model.with_suffix(".out")
    owner = spawn(["ferry", "recv", "mailbox/direct", "--output", output], env=broker.env)
    ferry(broker, "send", "mailbox/direct", model)
    assert owner.wait(PATIENCE) == 0


def test_counters_outlive_their_channels_and_include_direct_mailboxes(brokers, spawn, tmp_path):
    broker = brokers.start(WATCHED)
    model, _ = write_model(tmp_path / "model", MIB)
    pass_through_mailbox(broker, spawn, model)
    assert_carries(broker, broker, tmp_path, MIB)
    wait_until(lambda: not stats(broker)["channels"])
    ferry(broker, "send", "queue/kept", model)
    values = scrape(broker)
    assert values['ferry_messages_total{namespace="default"}'] == 3
    assert 3 * MIB <= values['ferry_message_bytes_total{namespace="default"}'] < 3.1 * MIB
    assert values['ferry_latency_seconds_count{namespace="default"}'] == 2
    assert values['ferry_channel_depth{namespace="default",channel="queue/*"}'] == 1
    assert values['ferry_channel_messages_total{namespace="default",channel="queue/kept"}'] == 1
    assert values['ferry_pool_used_bytes{namespace="default",pool="host"}'] >= MIB


def test_rates_and_latencies_follow_the_traffic(broker, tmp_path):
    model, _ = write_model(tmp_path / "model", MIB)
    began = time.monotonic()
    for _ in range(2):
        ferry(broker, "send", "queue/slow", model)
    report = stats(broker)
    (channel,) = report["channels"]
    assert channel["messages_per_second"] * report["broker"]["rate_seconds"] == pytest.approx(2)
    time.sleep(0.3)
    ferry(broker, "recv", "queue/slow", "--output", tmp_path / "out")
    latency = stats(broker)["channels"][0]["latency"]
    assert 0.15e9 < latency["p50_ns"] <= latency["p99_ns"] < 2e9 * (time.monotonic() - began)
    wait_until(lambda: stats(broker)["channels"][0]["bytes_per_second"] == 0)


def test_a_scrape_counts_full_channels_and_leaves_the_rates_alone(brokers, spawn, tmp_path):
    broker = brokers.start(WATCHED)
    model, _ = write_model(tmp_path / "model")
    ferry(broker, "send", "queue/kept", model, "--max-messages", "1")
    full = 'ferry_channels_full{namespace="default",channel="queue/*"}'
    assert scrape(broker)[full] == 0
    spawn(["ferry", "send", "queue/kept", model], env=broker.env)
    wait_until(lambda: scrape(broker)[full] == 1, "the waiting sender")
    wait_until(lambda: stats(broker)["channels"][0]["messages_per_second"] == 0)
    time.sleep(1)
    scrape(broker)
    time.sleep(1)
    assert stats(broker)["channels"][0]["messages_per_second"] == 0


def test_clients_cannot_add_series(brokers, tmp_path):
    broker = brokers.start(WATCHED)
    model, _ = write_model(tmp_path / "model")
    ferry(broker, "send", "queue/first", model)
    before = set(scrape(broker))
    for name in ("queue/second", 'queue/a"b', "topic/third"):
        ferry(broker, "send", name, model)
    assert set(scrape(broker)) == before


@pytest.mark.parametrize(
    ("text", "status"),
    [
        (b"GET /healthz?verbose HTTP/1.0\n\n", 200),
        (b"GET /other HTTP/1.1\r\n\r\n", 404),
        (b"POST /metrics HTTP/1.1\r\n\r\n", 405),
        (b"GET /" + b"a" * 256 + b" HTTP/1.1\r\n\r\n", 414),
        (b"GET / HTTP/1.1\r\n".ljust(16384, b"h"), 431),
        (b"GET /metrics\0 HTTP/1.1\r\n\r\n", 400),
        (b"\n\n", 400),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_requests_get_their_status_despite_silent_callers(brokers, text, status):
    host, port = metrics_url(brokers.start(WATCHED)).removeprefix("http://").split(":")
    with contextlib.ExitStack() as stack:
        callers = [socket.create_connection((host, int(port)), PATIENCE) for _ in range(100)]
        for caller in callers:
            stack.enter_context(caller)
        callers[-1].sendall(text[:1])
        callers[-1].sendall(text[1:])
        assert callers[-1].recv(12) == b"HTTP/1.1 %d" % status


def test_every_field_and_metric_is_documented(brokers, root, tmp_path):
    near, far = brokers.cluster(2, WATCHED)
    model, _ = write_model(tmp_path / "model")
    for _ in range(2):
        ferry(near, "send", "queue/kept@b1", model)
    ferry(far, "recv", "queue/kept", "--output", tmp_path / "out")

    def fields(value):
        if isinstance(value, dict):
            yield from value
            value = list(value.values())
        for part in value if isinstance(value, list) else ():
            yield from fields(part)

    documented = set(re.findall(r"(?:`|## )([a-z_0-9]+)", (root / "docs/stats.md").read_text()))
    assert set(fields(stats(far))) <= documented
    metrics = set(re.findall(r"# TYPE (\w+)", get(f"{metrics_url(far)}/metrics")[1]))
    assert metrics | {"ferry_fallback", "ferry_stats"} == {
        name for name in documented if name[:6] == "ferry_"
    }


@needs_prometheus
def test_the_alerts_pass_promtool_and_fire_when_they_should(root):
    for arguments in (
        ["check", "config", root / "deploy/prometheus/prometheus.yml"],
        ["test", "rules", root / "tests/programs/alerts_test.yml"],
    ):
        subprocess.run(["promtool", *arguments], check=True, timeout=PATIENCE)


@needs_prometheus
def test_prometheus_scrapes_what_the_dashboard_and_alerts_ask_for(brokers, root, spawn, tmp_path):
    near, far = brokers.cluster(2, WATCHED)
    assert_carries(near, far, tmp_path, MIB)
    text = get(f"{metrics_url(far)}/metrics")[1]
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)

    alerts = root / "deploy/prometheus/alerts.yml"
    targets = [metrics_url(broker).removeprefix("http://") for broker in (near, far)]
    config = {
        "global": {"scrape_interval": "100ms", "scrape_timeout": "100ms"},
        "rule_files": [str(alerts)],
        "scrape_configs": [{"job_name": "ferryd", "static_configs": [{"targets": targets}]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{brokers.reserve_port()}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    spawn(["prometheus", *flags, f"--web.listen-address={address}"], cwd=tmp_path)

    def query(expression):
        with contextlib.suppress(OSError):
            status, body = get(
                f"http://{address}/api/v1/query?query={urllib.parse.quote(expression)}"
            )
            assert status in (200, 503), body
            results = json.loads(body)["data"]["result"] if status == 200 else []
            return [float(each["value"][1]) for each in results if each["value"][1] != "NaN"]

    wait_until(lambda: query("count(ferry_info)") == [2], "the first scrapes")
    assert_carries(near, far, tmp_path, MIB)
    assert_carries(near, near, tmp_path)
    wait_until(lambda: query("sum(ferry_messages_total)") == [3])
    wait_until(lambda: max(query("ferry_peer_received_bytes_total") or [0]) >= 2 * MIB)

    dashboard = json.loads((root / "deploy/grafana/tensorferry.json").read_text())
    expressions = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    variables = " ".join(variable["query"] for variable in dashboard["templating"]["list"])
    for metric, label in re.findall(r"label_values\((\w+), (\w+)\)", variables):
        expressions.append(f'{metric}{{{label}!=""}}')
    expressions += set(re.findall(r"ferry_\w+", alerts.read_text())) - {"ferry_fallback"}
    assert len(expressions) > 30
    for expression in expressions:
        filled = re.sub(r"\$\w+", ".*", expression.replace("$__rate_interval", "5m"))
        wait_until(lambda filled=filled: query(filled), filled)
