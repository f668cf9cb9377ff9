"""The broker's defaults, TLS, a user's own Redis under an ACL, and where secrets may show."""

import json
import re
import socket
import ssl
import stat
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import redis
from kombu.exceptions import OperationalError

import edgepool
from edgepool.ops import wire
from edgepool.scheduler.broker.address import Address
from edgepool.scheduler.broker.server import server_program
from edgepool.scheduler.broker.service import new_certificate
from edgepool.scheduler.errors import Denied, JobFailed, RedisFault
from edgepool.worker.consumer.app import celery_app
from tests.support.cluster import EDGEPOOL, Cluster, command, script, wait_for
from tests.support.network import Network
from tests.support.scripted_worker import CRASH

MANUAL = Path(__file__).parents[3] / "docs" / "security.md"


@pytest.fixture
def own_redis(tmp_path):
    """Starts a Redis that edgepool did not configure, and gives its port."""

    def start(settings):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        lines = ["bind 127.0.0.1", f"dir {tmp_path}", *settings(port)]
        (tmp_path / "redis.conf").write_text("\n".join(lines))
        cluster.start([server_program(), tmp_path / "redis.conf"], "redis")
        wait_for(lambda: "Ready to accept" in cluster.log("redis"))
        return cluster, port

    with Cluster(tmp_path) as cluster:
        yield start


def test_the_broker_is_safe_by_default_and_shows_no_secret(cluster):
    address = Address.of(cluster.url)
    settings = cluster.redis.config_get("bind", "maxmemory*", "append*")
    assert (settings["bind"], settings["maxmemory-policy"]) == ("127.0.0.1", "noeviction")
    assert (settings["appendonly"], settings["appendfsync"]) == ("yes", "everysec")
    assert 0 < int(settings["maxmemory"]) < psutil.virtual_memory().total / 2
    with pytest.raises(redis.AuthenticationError):
        redis.Redis(address.host, address.port).ping()
    for path in (data := cluster.folder / "data", *data.rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path

    worker = cluster.worker("w")
    job = cluster.submit(script(1))
    job.result()
    parents = [psutil.Process(process.pid) for process in (worker, cluster.broker)]
    processes = [*parents, *(child for p in parents for child in p.children(recursive=True))]
    shown = [repr(cluster.pool), repr(address), *(" ".join(p.cmdline()) for p in processes)]
    cluster.kill(cluster.broker)
    wait_for(lambda: "Cannot reach" in cluster.log("w"))
    shown += [cluster.log("w"), cluster.log("broker"), cluster.command("jobs", code=2).stderr]
    assert address.password not in "".join(shown)


def test_a_broker_refuses_a_folder_or_a_port_that_is_in_use(cluster, tmp_path):
    assert "Another broker" in command("broker", "--data", tmp_path / "data", code=2).stderr
    taken = ["--data", tmp_path / "other", "--port", Address.of(cluster.url).port]
    assert "Cannot listen" in command("broker", *taken, code=2).stderr


def test_the_url_can_go_to_a_file_and_come_from_it(tmp_path):
    path = tmp_path / "url"
    with Cluster(tmp_path) as cluster:
        broker = [*EDGEPOOL, "broker", "--port", 0, "--data", tmp_path / "data", "--url-file", path]
        process = cluster.start(broker, "broker")
        wait_for(path.exists)
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        assert command("jobs", "--json", "--pool", path).stdout.strip() == "[]"
        (server,) = psutil.Process(process.pid).children()
        process.terminate()
        assert (process.wait(60), server.is_running()) == (0, False)
        assert Address.of(path).password not in cluster.log("broker")


@pytest.mark.parametrize(
    "url",
    ["http://:hunter2@a", "redis://:hunter2@a:x", "rediss://:hunter2@a?cert=AAAA", ":hunter2@a:1"],
)
def test_a_malformed_url_is_refused_without_being_quoted(url):
    with pytest.raises(edgepool.Error, match="redis://:PASSWORD") as raised:
        Address.of(url)
    assert "hunter2" not in str(raised.value)


def test_a_wrong_certificate_or_password_is_refused(tmp_path):
    with Network([]) as network, network.cluster(tmp_path) as cluster:
        address = replace(Address.of(cluster.url), host="127.0.0.1")
        edgepool.Pool(address.url).close()
        other = ssl.PEM_cert_to_DER_cert(new_certificate().decode().partition("-----BEGIN PRIV")[0])
        for change, reason in [
            ({"certificate": other}, "certificate that is not trusted"),
            ({"certificate": None}, "certificate that is not trusted"),
            ({"password": "guess"}, "refuses the password"),
            ({"tls": False, "certificate": None}, "Cannot reach"),
        ]:
            url = replace(address, **change).url
            assert reason in command("worker", "--pool", url, code=2).stderr


def test_a_server_that_the_system_trusts_is_not_sent_a_pinned_urls_password(
    own_redis, tmp_path, monkeypatch
):
    authority, pem = tmp_path / "authority.pem", tmp_path / "server.pem"
    request = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes"]
    signed = ["-CA", authority, "-addext", "subjectAltName=IP:127.0.0.1"]
    for path, options in [(authority, []), (pem, signed)]:
        files = ["-subj", f"/CN={path.stem}", "-keyout", path, "-out", path]
        subprocess.run([*request, *options, *files], check=True, capture_output=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(authority))
    tls = ["port 0", f"tls-cert-file {pem}", f"tls-key-file {pem}", "tls-auth-clients no"]
    _, port = own_redis(lambda port: [f"tls-port {port}", *tls, "requirepass secret"])
    plain = Address("127.0.0.1", port, "secret", tls=True)
    other = ssl.PEM_cert_to_DER_cert(new_certificate().decode().partition("-----BEGIN PRIV")[0])
    pinned = replace(plain, certificate=other)
    admin = redis.Redis.from_url(plain.server_url, single_connection_client=True)
    admin.config_resetstat()

    for url in (pinned.url, replace(pinned, authorities=str(authority)).url):
        with pytest.raises(Denied, match="not the one in the URL"):
            edgepool.Pool(url)
    assert "not trusted" in command("worker", "--pool", pinned.url, code=2).stderr
    assert "not trusted" in command("doctor", "--pool", pinned.url, code=1).stdout
    app = celery_app(pinned, "slot")
    for connection in (app.connection_for_read(), app.connection_for_write()):
        with pytest.raises(OperationalError, match="not the one in the URL"):
            connection.ensure_connection(max_retries=0)
    assert admin.info("stats")["total_connections_received"] >= 6
    assert set(admin.info("commandstats")) == {"cmdstat_config|resetstat", "cmdstat_info"}

    edgepool.Pool(plain.url).close()
    assert "cmdstat_auth" in admin.info("commandstats")


def test_only_what_the_acl_forbids_is_reported_as_a_denial(cluster):
    cluster.redis.execute_command("ACL", "SETUSER", "default", "-zcard")
    with pytest.raises(Denied, match="ACL"):
        cluster.pool.workers()
    cluster.redis.set("edgepool:slots", "of another type")
    with pytest.raises(RedisFault, match="WRONGTYPE"):
        cluster.pool.workers()


def test_a_users_redis_works_over_tls_under_a_prefix_and_the_documented_acl(own_redis, tmp_path):
    pem = tmp_path / "server.pem"
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    request = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", *names]
    subprocess.run([*request, "-keyout", pem, "-out", pem], check=True, capture_output=True)
    rule = re.search(r"^user edgepool .*", MANUAL.read_text(), re.MULTILINE)[0]
    tls = ["port 0", f"tls-cert-file {pem}", f"tls-key-file {pem}", "tls-auth-clients no"]
    users = [rule.replace("PASSWORD", "p@ss/word"), "requirepass admin", "appendonly yes"]
    cluster, port = own_redis(lambda port: [f"tls-port {port}", *tls, *users])
    url = f"rediss://edgepool:p%40ss%2Fword@127.0.0.1:{port}/0?prefix=team:"
    with pytest.raises(Denied, match="not trusted"):
        edgepool.Pool(url)
    with pytest.raises(Denied, match="not trusted"):
        edgepool.Pool(f"{url}&ssl_ca_certs={pem}".replace("127.0.0.1", "localhost"))
    cluster.use(f"{url}&ssl_ca_certs={pem}")
    cluster.worker("w")
    rows = script(9, faults={4: CRASH})
    job = cluster.submit(rows, split="workload", batch_size=3, trace=tmp_path / "trace.json")
    assert list(job.failures) == [4]
    found = cluster.pool.run(cluster.model, {"script": rows[:4]})
    np.testing.assert_array_equal(found["y"], 2 * rows[:4] + 1)
    cluster.submit(rows).cancel()
    assert cluster.command("jobs").stderr == ""
    cluster.pool.drain("w")
    wait_for(lambda: not cluster.names())
    admin = redis.Redis("127.0.0.1", port, password="admin", ssl=True, ssl_ca_certs=str(pem))
    assert {entry["object"] for entry in admin.acl_log()} <= {"client|setinfo"}
    assert all(key.startswith(b"team:") for key in admin.scan_iter())


def test_settings_that_would_lose_data_are_reported(own_redis):
    _, port = own_redis(lambda port: [f"port {port}", "maxmemory-policy allkeys-lru"])
    warnings = command("workers", "--pool", f"redis://127.0.0.1:{port}").stderr
    assert "Set noeviction" in warnings
    assert "Set appendonly yes" in warnings


def test_a_worker_drops_messages_that_are_not_its_task(cluster):
    worker = cluster.worker("w")
    (slot,) = cluster.redis.zrange("edgepool:slots", 0, -1)
    for task, kind in [("celery.map", "x-msgpack"), ("edgepool.stage", "x-python-serialize")]:
        headers = {"task": task, "id": "1"}
        message = {"body": "", "content-type": f"application/{kind}", "headers": headers}
        message["properties"] = {"delivery_tag": task, "delivery_info": {}}
        cluster.redis.lpush(b"edgepool:queue:" + slot, json.dumps(message))
    rows = script(2)
    np.testing.assert_array_equal(cluster.submit(rows).result(60)["y"], 2 * rows + 1)
    assert worker.poll() is None
    assert "starts again" not in cluster.log("w")


@pytest.mark.parametrize("damage", ["name", "content"])
def test_a_model_must_be_named_by_the_hash_of_its_content(cluster, tmp_path, damage):
    job = cluster.submit(script(1), wait=True)
    key = f"edgepool:job:{job.id}"
    spec = wire.unpack(cluster.redis.hget(key, "spec"))
    if damage == "name":
        stages = (replace(spec.stages[0], model="../outside"),)
        cluster.redis.hset(key, "spec", wire.pack(replace(spec, stages=stages)))
    else:
        cluster.redis.rpush(f"edgepool:model:{spec.stages[0].model}", wire.pack(0))
    cluster.worker("w", env={"EDGEPOOL_CACHE": str(tmp_path / "cache")})
    with pytest.raises(JobFailed, match="hash"):
        job.result()
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("form", ["--pool {}", "--pool={}"])
def test_a_typed_url_is_in_no_arguments_of_a_workers_processes(cluster, form):
    worker = cluster.worker("w", *form.format(cluster.url).split(), env={"EDGEPOOL_URL": ""})
    parent = psutil.Process(worker.pid)
    shown = [" ".join(p.cmdline()) for p in (parent, *parent.children(recursive=True))]
    assert len(shown) == 3
    assert Address.of(cluster.url).password not in "".join(shown)
