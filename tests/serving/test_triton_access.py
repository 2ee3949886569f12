"""A real Triton that demands TLS, a client certificate and a restricted-API header."""

import os
import shutil
import subprocess
import sys
import time
import uuid
from contextlib import closing

import numpy as np
import pytest

from pathembed.errors import ServerError, UsageError
from pathembed.serving.addresses import free_ports, is_listening
from pathembed.serving.triton_client import open_triton
from pathembed.serving.triton_server import supervisor
from pathembed.serving.triton_server.install import DEVICE_VARIABLE, prepare_server

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    for name in ("server", "client"):
        command = "openssl req -x509 -nodes -days 2 -newkey rsa:2048"
        command += f" -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        command += f" -keyout {name}.key -out {name}.pem"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def address(entry, keys, tmp_path_factory):
    scratch, prefix = tmp_path_factory.mktemp("triton"), f"pathembed_triton_{uuid.uuid4().hex}"
    shutil.copytree(entry.path, scratch / "models" / "tiny")
    installation = prepare_server(scratch, local_only=True)
    port = free_ports("127.0.0.1", {"grpc": 0})["grpc"]
    command = [
        *(sys.executable, supervisor.__file__, str(os.getpid()), scratch, prefix),
        *installation.command,
        f"--model-repository={scratch / 'models'}",
        f"--backend-config=python,shm-region-prefix-name={prefix}",
        *("--allow-http=false", "--allow-metrics=false", "--log-info=false"),
        *("--grpc-address=127.0.0.1", f"--grpc-port={port}", "--exit-timeout-secs=1"),
        *("--grpc-use-ssl=true", "--grpc-use-ssl-mutual=true"),
        f"--grpc-server-cert={keys / 'server.pem'}",
        f"--grpc-server-key={keys / 'server.key'}",
        f"--grpc-root-cert={keys / 'client.pem'}",
        "--grpc-restricted-protocol=inference,shared-memory:lab=s3cret",
    ]
    environment = os.environ | installation.environment | {DEVICE_VARIABLE: "cpu"}
    with subprocess.Popen(command, env=environment, start_new_session=True) as server:
        try:
            while not is_listening(f"127.0.0.1:{port}"):
                assert server.poll() is None
                time.sleep(0.1)
            yield f"127.0.0.1:{port}"
        finally:
            server.terminate()


@pytest.fixture
def setting(keys, monkeypatch):
    def change(**values):
        for name, value in values.items():
            monkeypatch.setenv(f"PATHEMBED_TRITON_{name}", str(value))

    change(CA=keys / "server.pem", CERT=keys / "client.pem", KEY=keys / "client.key")
    change(HEADER="lab=s3cret")
    return change


@pytest.mark.parametrize("shared", [True, False])
def test_a_client_with_every_credential_is_served(address, setting, tiles, expected, shared):
    with closing(open_triton(f"grpcs://{address}", "tiny", shared_memory=shared)) as encoder:
        np.testing.assert_allclose(encoder.encode(tiles), expected, atol=1e-5)
        assert encoder.shared_memory == shared


@pytest.mark.parametrize("header", ["", "lab=outdated"])
def test_a_missing_header_is_named_and_not_retried(address, setting, tiles, caplog, header):
    setting(HEADER=header)
    encoder = open_triton(f"grpcs://{address}", "tiny")
    with closing(encoder), pytest.raises(ServerError, match="Set PATHEMBED_TRITON_HEADER"):
        encoder.encode(tiles)
    assert "Retrying" not in caplog.text


def test_each_mistake_with_tls_says_what_to_check(address, setting, keys):
    with pytest.raises(ServerError, match="write grpcs://"):
        open_triton(address, "tiny")
    for mistake, error, message in [
        ({"CERT": "", "KEY": ""}, ServerError, "PATHEMBED_TRITON_CERT"),
        ({"CERT": keys / "client.pem"}, UsageError, "go together"),
        ({"KEY": keys / "client.key", "CA": keys / "client.pem"}, ServerError, "TRITON_CA"),
        ({"CA": keys / "absent.pem"}, UsageError, "TRITON_CA must name PEM files"),
        ({"HEADER": "s3cret"}, UsageError, "KEY=VALUE"),
    ]:
        setting(**mistake)
        with pytest.raises(error, match=message) as raised:
            open_triton(f"grpcs://{address}", "tiny")
        assert "s3cret" not in str(raised.value)
