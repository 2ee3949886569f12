"""Addresses other than loopback exist here only in process, or in a network namespace."""

import io
import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx2
import pytest
import segno
import trustme
from click.testing import CliRunner

from pathembed.cli.main import main
from tests.support.commands import wait_until
from tests.web.support import TOKEN

LAN = "http://192.0.2.7:8080"


@pytest.mark.parametrize(
    "headers, status",
    [
        ({"host": "localhost:9000"}, 200),
        ({"host": "[::1]:8080"}, 200),
        ({"host": "rebound.example:8080"}, 400),
        ({"host": "127.0.0.1.example"}, 400),
        ({"host": "192.0.2.7"}, 200),
        ({"host": "["}, 400),
        ({"origin": "http://127.0.0.1:8080"}, 200),
        ({"origin": "http://127.0.0.1:9000"}, 403),
        ({"origin": "https://elsewhere.example"}, 403),
        ({"origin": "null"}, 403),
    ],
)
def test_host_and_origin_are_checked(client, headers, status):
    assert client.get("/api/health", headers=headers).status_code == status
    assert client.post("/api/search", data={"slide": "a"}, headers=headers).status_code == status


def test_other_sites_cannot_embed_an_answer_and_browsers_do_not_store_it(client):
    headers = client.get("/api/picture?slide=a").headers
    assert headers["cross-origin-resource-policy"] == "same-origin"
    assert headers["cache-control"] == "no-store"
    assert "frame-ancestors 'none'" in client.get("/").headers["content-security-policy"]


def test_loopback_needs_a_token_too_which_is_new_each_time(example):
    with example.client(token=None) as client:
        made = client.app.state.token
        assert client.get("/api/slides").status_code == 401
        assert client.get("/api/slides", headers={"authorization": f"Bearer {made}"}).is_success
    assert made != example.app(token=None).state.token


def test_an_error_shows_no_folder_of_the_server(client, example):
    detail = client.post("/api/search", data={"slide": "a", "where": "organ=lip"}).json()["detail"]
    assert detail.startswith("atlas has no column") and str(example.folder) not in detail


def test_the_browser_gets_the_link_in_a_private_file(example, tmp_path, monkeypatch):
    (browser := tmp_path / "browser").write_text(f'#!/bin/sh\necho "$1" > {tmp_path}/opened\n')
    browser.chmod(0o755)
    monkeypatch.setenv("BROWSER", str(browser))
    with command_running(example) as (printed, _):
        wait_until(lambda: (tmp_path / "opened").exists() and (tmp_path / "opened").read_text())
        page = Path((tmp_path / "opened").read_text().strip().removeprefix("file://"))
        assert printed.split()[1] in page.read_text() and not page.parent.stat().st_mode & 0o077
    assert not page.exists()


def test_every_route_needs_the_token(example):
    with example.client(LAN, {}, allowed_hosts=["Atlas.example"]) as client:
        bearer = {"authorization": f"Bearer {TOKEN}"}
        routes = client.get("/openapi.json", headers=bearer).json()["paths"]
        assert len(routes) > 10
        for path in [*routes, "/", "/docs", "/openapi.json", "/static/main.js", "/?token=é"]:
            for headers in ({}, {"authorization": f"Bearer {TOKEN}x"}, {"authorization": "Bearer"}):
                assert client.get(path, headers=headers).status_code == 401
        assert client.get("/", headers=bearer | {"host": "atlas.example"}).status_code == 200
        assert client.get("/", headers=bearer | {"host": "other.example"}).status_code == 400


def test_the_link_trades_its_token_for_a_cookie(example):
    with example.client(LAN.replace("http", "https"), {}) as client:
        page = client.get("/", params={"token": TOKEN})
        assert page.status_code == 200 and TOKEN not in str(page.url)
        assert {"HttpOnly", "Secure"} <= set(page.history[0].headers["set-cookie"].split("; "))
        assert client.get("/api/health").status_code == 200


@contextmanager
def command_running(example, *words, prefix=()):
    """Yields what `pathembed ui` printed, and its process."""
    paths = ["-c", example.atlas, "--repository", example.repository]
    command = [*prefix, sys.executable, "-m", "pathembed", "ui", *paths, "--port", "0", *words]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as ui:
        try:
            printed = ""
            while "Ctrl-C" not in printed:
                line = ui.stdout.readline()
                assert line, printed
                printed += line
            yield printed, ui
        finally:
            ui.send_signal(signal.SIGINT)
        assert (ui.stdout.read(), ui.wait()) == ("", 0)


def test_the_command_serves_tls_on_loopback_and_stops_cleanly(example, tmp_path):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(cert := tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(key := tmp_path / "key.pem")
    with command_running(example, "--tls-cert", cert, "--tls-key", key) as (printed, _):
        address, token = printed.split()[1].split("?token=")
        assert address.startswith("https://127.0.0.1:")
        with httpx2.Client(base_url=address, verify=trusting, trust_env=False) as client:
            assert client.get("api/health").status_code == 401
            client.get("", params={"token": token})
            assert client.get("api/health").json()["tiles"]


def test_on_a_network_the_command_prints_a_link_with_a_token_and_its_qr_code(example):
    setup = 'ip link set lo up && ip address add 192.0.2.7/32 dev lo && exec "$@"'
    apart = ["unshare", "--net", "sh", "-c", setup, "sh"]
    if not shutil.which("ip") or os.geteuid() or subprocess.run([*apart, "true"]).returncode:
        pytest.skip("needs root and iproute2, for a network namespace")
    with command_running(example, "--host", "0.0.0.0", prefix=apart) as (printed, ui):
        link = printed.partition("Open ")[2].split()[0]
        address, token = link.split("?token=")
        ask = (
            "import sys, httpx2; client = httpx2.Client(follow_redirects=True, trust_env=False);"
            "print(*(client.get(url).status_code for url in sys.argv[1:]))"
        )
        inside = ["nsenter", f"--net=/proc/{ui.pid}/ns/net", sys.executable, "-c", ask]
        statuses = subprocess.check_output([*inside, address, link, f"{address}api/health"])
    assert address.startswith("http://192.0.2.7:") and len(token) >= 24
    assert statuses.split() == [b"401", b"200", b"200"]
    segno.make_qr(link).terminal(code := io.StringIO(), compact=True)
    assert code.getvalue() in printed
    assert "Without --tls-cert" in printed


@pytest.mark.parametrize(
    "words, status, cause",
    [
        (["--tls-cert", __file__], 2, "go together"),
        (["--tls-cert", __file__, "--tls-key", __file__], 2, "not a PEM certificate"),
        (["--token", "short"], 2, "16 or more"),
        (["--allow-host", "https://atlas.example"], 2, "plain name"),
        (["--port", "0", "-c", "nowhere"], 1, "not a collection"),
        ([], 1, "Choose another --port"),
    ],
)
def test_the_command_names_what_stops_it(example, monkeypatch, words, status, cause):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        usual = ["-c", str(example.atlas), "--port", str(taken.getsockname()[1])]
        result = CliRunner().invoke(main, ["ui", *usual, *words])
    assert result.exit_code == status and cause in result.stderr
