"""`embed --ray`, on a real cluster of two nodes on this host."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from pathembed.embedding.embed import embed
from pathembed.embedding.options import Runtime
from pathembed.embedding.ray_cluster import worker_resources
from pathembed.errors import DeviceError, ServerError, UsageError
from pathembed.store.collection import Collection
from pathembed.store.maintenance import check, info
from tests.support.models import tiny_entry
from tests.support.namespace import require_isolation
from tests.support.slides import glass_image, tissue_image, tissue_texture, write_svs
from tests.support.states import CloseVectors

# A reader that opens a slide while the file `hold` exists says so, and waits until that is gone.
# One that opens poison.svs kills its worker.
HOLD = """
import os, pathlib, sys, time

def on_event(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".svs"):
        if str(arguments[0]).endswith("poison.svs"):
            os.kill(os.getppid(), 9)
        hold = pathlib.Path(__file__).with_name("hold")
        if hold.exists():
            hold.with_name(f"held-by-{os.getppid()}").touch()
            while hold.exists():
                time.sleep(0.05)

if "pathembed.support.processes" in sys.orig_argv:
    sys.addaudithook(on_event)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Slides, patches and a broken file, and `single`: what one process makes of them."""
    folder = tmp_path_factory.mktemp("cohort")
    for number in range(6):
        write_svs(folder / "in" / f"s{number}.svs", tissue_image(1500, 1200, seed=number))
    write_svs(folder / "in" / "blank.svs", glass_image(900, 900))
    (folder / "in" / "torn.svs").write_bytes((folder / "in" / "s0.svs").read_bytes()[:3000])
    for number in range(3):
        Image.fromarray(tissue_texture(150, 150, number)).save(folder / "in" / f"p{number}.png")
    (folder / "cases.csv").write_text("slide_id,case_id,site\ns1,one,lung\ns2,one,skin\n")
    (folder / "sitecustomize.py").write_text(HOLD)
    tiny_entry(folder / "models")
    run(folder, folder / "single", index=False)
    return folder


def run(folder, collection, **options):
    options |= {"encoder": "tiny", "precision": "fp32", "repository": folder / "models"}
    return embed(folder / "in", collection, metadata=folder / "cases.csv", **options)


def assert_as_in_one_process(folder, collection):
    ours, single = Collection(collection), Collection(folder / "single")
    assert len(single.slides()) == 10
    for slide, expected in zip(ours.slides(), single.slides(), strict=True):
        for column in ("slide_id", "case_id", "metadata", "path"):
            assert getattr(slide, column) == getattr(expected, column)
        np.testing.assert_array_equal(ours.read(slide).coords, single.read(expected).coords)
        assert CloseVectors(ours.read(slide).features) == single.read(expected).features
    assert len(list(ours.features_folder.iterdir())) == 8
    assert check(collection) == []


@pytest.fixture
def ray_home(folder, monkeypatch):
    """Where Ray keeps its token and its sockets, whose paths must be short."""
    require_isolation()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        monkeypatch.setenv("HOME", scratch)
        monkeypatch.setenv("RAY_TMPDIR", scratch)
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(folder), *sys.path]))
        yield


@pytest.fixture
def cluster(ray_home, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    from ray.cluster_utils import Cluster

    nodes, size = Cluster(), {"num_cpus": 1, "object_store_memory": 100 << 20}
    try:
        nodes.add_node(include_dashboard=False, **size)
        nodes.add_node(**size)
        yield nodes
    finally:
        nodes.shutdown()


def run_on_both(folder, collection, cluster, meanwhile):
    """Call `meanwhile` with the two workers, once each of them is in the middle of a slide."""
    (folder / "hold").touch()
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(run, folder, collection, ray=cluster.address)
        try:
            deadline = time.monotonic() + 120
            while len(notes := list(folder.glob("held-by-*"))) < 2:
                assert time.monotonic() < deadline and not running.done(), running.exception(0)
                time.sleep(0.05)
            meanwhile([psutil.Process(int(note.name.rpartition("-")[2])) for note in notes])
        finally:
            (folder / "hold").unlink()
        report = running.result()
    for note in folder.glob("held-by-*"):
        note.unlink()
    assert [failure.path for failure in report.failed] == [str(folder / "in" / "torn.svs")]
    assert (report.embedded, report.empty, report.precision) == (10, ["blank"], "fp32")
    assert_as_in_one_process(folder, collection)
    assert info(collection).indexed_tiles == report.tiles
    return report


@pytest.mark.isolated
def test_two_nodes_match_one_process_even_if_they_are_killed(
    folder, cluster, tmp_path, caplog, capsys
):
    report = run_on_both(folder, tmp_path / "unharmed", cluster, len)
    assert report.device == "2 × cpu on Ray" and "lost" not in caplog.text

    def kill_one_worker_and_the_others_node(workers):
        (node,) = cluster.worker_nodes
        raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
        (on_the_head,) = set(workers) - set(raylet.children(recursive=True))
        for process in [on_the_head, *raylet.children(), raylet]:
            process.kill()

    report = run_on_both(folder, tmp_path / "harmed", cluster, kill_one_worker_and_the_others_node)
    assert report.device == "1 × cpu on Ray" and caplog.text.count("worker was lost") == 2

    poison = write_svs(tmp_path / "poison.svs", tissue_image(900, 900))
    inputs, options = [poison, folder / "in" / "s0.svs"], {"repository": folder / "models"}
    report = embed(
        inputs, tmp_path / "p", encoder="tiny", ray=cluster.address, index=False, **options
    )
    assert report.embedded == 1 and "crashed its Ray worker 3 times" in report.failed[0].reason
    assert capsys.readouterr().out == ""


@pytest.mark.isolated
def test_a_local_cluster_listens_on_loopback_and_keeps_stdout_clean(folder, ray_home, tmp_path):
    command = [sys.executable, "-m", "pathembed", "embed", "in", "-c", tmp_path, "--ray", "local"]
    command += ["--encoder", "tiny", "--repository", "models", "--precision", "fp32"]
    command += ["--metadata", "cases.csv", "--no-index", "--json"]
    addresses, children = set(), set()
    # The first test's choice must not be what keeps this cluster on loopback.
    assert "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER" not in os.environ
    process = psutil.Popen(command, cwd=folder, stdout=subprocess.PIPE)
    while process.poll() is None:
        children.update(process.children(recursive=True))
        sockets = psutil.net_connections("tcp")
        addresses |= {it.laddr.ip for it in sockets if it.status == psutil.CONN_LISTEN}
        time.sleep(0.3)
    assert json.load(process.stdout)["embedded"] == 10
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert not psutil.wait_procs(children, timeout=20)[1]
    assert_as_in_one_process(folder, tmp_path)


def test_each_gpu_gets_a_worker_and_a_share_of_its_nodes_cores():
    def shares(nodes, device="auto", precision="auto", triton=None, int8=False):
        listed = [{"NodeID": n, "Alive": n != "dead", "Resources": has} for n, has in nodes.items()]
        found = worker_resources(listed, Runtime(Path(), device, precision, triton), int8=int8)
        return [(it.node_id, it.cores, it.has_gpu) for it in found]

    nodes = {"head": {"CPU": 4.0}, "big": {"CPU": 32.0, "GPU": 2.0}, "dead": {"CPU": 8, "GPU": 1}}
    assert shares(nodes) == shares(nodes, "cuda", "bf16") == [("big", 16, True)] * 2
    on_cpus = {"device": "cpu"}, {"precision": "bf16"}, {"triton": "server:8001"}, {"int8": True}
    for without_gpu in on_cpus:
        assert shares(nodes, **without_gpu) == [("head", 4, False), ("big", 32, False)]
    with pytest.raises(DeviceError, match="has no GPU"):
        shares({"head": {"CPU": 4.0}}, device="cuda")


def test_a_wrong_address_is_refused_before_any_work(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ServerError, match="No Ray head answers"):
            embed(tmp_path, tmp_path / "atlas", ray=f"127.0.0.1:{unused.getsockname()[1]}")
    for options in ({"ray": "head"}, {"ray": "local", "device": "cuda:1"}):
        with pytest.raises(UsageError):
            embed(tmp_path, tmp_path / "atlas", **options)
    assert not (tmp_path / "atlas").exists()
