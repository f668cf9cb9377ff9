"""The status page in a real browser, and the metrics."""

import os
import shutil
import signal
import subprocess
import urllib.error
import urllib.request

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from selenium import webdriver

from edgepool.dashboard.app import stage_runs, troubles
from edgepool.scheduler.broker.address import Address
from tests.support.cluster import EDGEPOOL, Cluster, doubling_model, script, signal_tree, wait_for
from tests.support.network import Network
from tests.support.scripted_worker import RAISE

NAME = "<img src=x onerror=alert(1)>"
QUIET = "gpu quic background-networking component-update sync"


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """A worker, a job with a failed row, a job that waits, and the dashboard's URL."""
    with Cluster(tmp_path_factory.mktemp("watched")) as cluster:
        cluster.start_broker()
        cluster.model = doubling_model(cluster.folder / "<b>model.onnx")
        dashboard = [*EDGEPOOL, "dashboard", "--port", 0]
        process = cluster.start(dashboard, "dashboard", stdout=subprocess.PIPE)
        cluster.worker(NAME, "--tag", '"quoted"')
        cluster.submit(script(8, faults={2: RAISE}), split="workload").result(partial=True)
        cluster.submit(script(5), batch_size=1, require="npu", wait=True)
        yield cluster, process.stdout.readline().strip()


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = ["--headless", "--no-first-run", *(f"--disable-{name}" for name in QUIET.split())]
    for flag in flags + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    assert shutil.which("chromedriver"), "install chromium and chromium-driver"
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def fetch(url, timeout=60, **options):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(url, **options), timeout=timeout) as response:
        return response.read().decode()


def text(browser, selector):
    return browser.execute_script("return document.querySelector(arguments[0]).innerText", selector)


def test_the_page_shows_the_pool_and_names_stay_text(watched, browser):
    cluster, url = watched
    browser.get(url)
    assert NAME in text(browser, "#boards")
    assert "+npu\n5" in text(browser, "#queues")
    for expected in ("<b>model.onnx", "1 failed", "MemoryError", "No live worker has the tag npu"):
        assert expected in text(browser, "#jobs")
    assert browser.find_elements("css selector", "main img, main b") == []
    assert "in 2 stages" in text(browser, "#jobs")
    assert "% transferring" in text(browser, "#boards")
    assert Address.of(cluster.url).password not in browser.page_source
    loaded = browser.execute_script(
        "return performance.getEntriesByType('resource').map(r => r.name)"
    )
    assert loaded
    assert all(name.startswith(url) for name in loaded)
    assert browser.get_log("browser") == []


def test_the_page_follows_the_pool_by_itself(watched, browser):
    cluster, url = watched
    browser.get(url)
    job = cluster.submit(script(300))
    wait_for(lambda: job.id in text(browser, "#jobs"))
    wait_for(lambda: "peak" in (chart := text(browser, "#throughput")) and "peak 0\n" not in chart)


def test_the_page_fits_a_phone_and_has_a_dark_form(watched, browser):
    looks = []
    for width, scheme in [(320, "dark"), (1400, "light")]:
        screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        browser.get(watched[1])
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
        looks.append(browser.execute_script("return getComputedStyle(document.body).color"))
    assert looks[0] != looks[1]


def test_metrics_have_the_queue_depth_by_capability(watched):
    found = scrape(watched[1])
    assert found["edgepool_queue_depth", "neon|opencl|reference +npu"] == 5
    assert found["edgepool_up",] == found["edgepool_workers",] == 1
    assert found["edgepool_rows_total",] >= 8
    assert found["edgepool_worker_memory_budget_bytes", NAME] > 0


@pytest.mark.parametrize(
    ("request_", "code"), [({"method": "POST"}, 405), ({"headers": {"Host": "other.test"}}, 400)]
)
def test_it_only_reads_and_only_under_its_own_name(watched, request_, code):
    with pytest.raises(urllib.error.HTTPError) as raised:
        fetch(watched[1], **request_)
    assert raised.value.code == code


def start_dashboard(cluster):
    process = cluster.start([*EDGEPOOL, "dashboard", "--port", 0], "page", stdout=subprocess.PIPE)
    return process, process.stdout.readline().strip()


def scrape(url):
    families = text_string_to_metric_families(fetch(url + "metrics"))
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_an_idle_pool_has_zeros_and_a_lost_board_is_named_until_it_returns(cluster, browser):
    _, url = start_dashboard(cluster)
    found = scrape(url)
    assert found["edgepool_queue_depth", "neon|opencl|reference"] == 0
    assert found["edgepool_jobs", "running"] == found["edgepool_slots_absent", "lost"] == 0
    assert found["edgepool_rows_per_second",] == 0
    killed, _, _ = cluster.workers("killed", "drained", "left")
    cluster.pool.drain("drained")
    cluster.kill(killed)
    struck = cluster.redis.time()[0]
    wait_for(lambda: cluster.names() == ["left"] and cluster.redis.zcard("edgepool:slots") == 1)
    since = {key[1:]: value for key, value in scrape(url).items() if "since" in key[0]}
    assert since == {
        ("it stopped answering", "cpu", "lost", "killed"): pytest.approx(struck, abs=3)
    }
    assert "killed/cpu was lost at" in cluster.command("workers").stdout
    browser.get(url)
    assert "killed lost" in " ".join(text(browser, "#boards").split())
    killed = cluster.worker("killed")
    assert [worker["state"] for worker in cluster.pool.workers(absent=True)] == ["idle", "idle"]
    cluster.pool.drain("left")
    cluster.kill(killed)  # No slot is left to reap this one.
    wait_for(lambda: [worker["state"] for worker in cluster.pool.workers(absent=True)] == ["lost"])
    cluster.pool.drain("killed")
    assert cluster.pool.workers(absent=True) == []


@pytest.mark.slow
def test_the_page_warns_when_it_is_old_and_shows_a_hung_pool_through_a_selection(cluster, browser):
    process, url = start_dashboard(cluster)
    browser.get(url)
    signal_tree(process, signal.SIGSTOP)
    wait_for(lambda: "the dashboard does not answer" in text(browser, "#age"))
    signal_tree(process, signal.SIGCONT)
    wait_for(lambda: "out of date" not in text(browser, "#age"))
    browser.execute_script("getSelection().selectAllChildren(document.querySelector('#jobs'))")
    wait_for(lambda: "text is selected" in text(browser, "#age"))
    signal_tree(cluster.broker, signal.SIGSTOP)
    for process in psutil.Process(cluster.broker.pid).children():
        process.suspend()
    assert "edgepool_up 0.0" in fetch(url + "metrics", timeout=5)
    wait_for(lambda: "Cannot reach the pool" in text(browser, "main"))


def test_it_watches_a_pool_over_tls(tmp_path):
    with Network([]) as network, network.cluster(tmp_path) as cluster:
        assert cluster.url.startswith("rediss:")
        cluster.worker("secure")
        _, url = start_dashboard(cluster)
        assert scrape(url)["edgepool_workers",] == 1
        assert "secure" in fetch(url)


def test_equal_stages_are_drawn_as_one():
    stages = [{"backends": [name], "workloads": 1, "queued": 2} for name in ["neon"] * 70 + ["x"]]
    runs = [(run["stages"], run["queued"]) for run in stage_runs(stages)]
    assert runs == [(70, 140), (1, 2)]


def test_it_starts_while_the_pool_is_down_and_says_so(cluster):
    cluster.kill(cluster.broker)
    _, url = start_dashboard(cluster)
    assert "edgepool_up 0.0" in fetch(url + "metrics")
    with pytest.raises(urllib.error.HTTPError) as raised:
        fetch(url)
    assert b"Cannot reach the pool" in raised.value.read()


def test_a_board_in_trouble_is_marked():
    well = {"throttled": None, "temperature": None, "free_memory": 2**30}
    assert troubles(well) == []
    assert troubles({**well, "throttled": True, "temperature": 84}) == ["throttled", "hot"]
