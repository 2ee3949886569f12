"""The compose file, as far as it can be checked without a Docker daemon."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from pathembed.export.repository.triton_config import ENGINE_CACHE

ROOT = Path(__file__).parents[1]
COMPOSE = ROOT / "deploy" / "compose.yaml"


def test_every_port_is_published_on_loopback_only():
    services = yaml.safe_load(COMPOSE.read_text())["services"]
    ports = {port for service in services.values() for port in service.get("ports", ())}
    assert {"127.0.0.1:8001:8001", "127.0.0.1:19530:19530"} <= ports
    assert all(port.startswith("127.0.0.1:") for port in ports)
    assert not any("network_mode" in service for service in services.values())


def test_compose_accepts_it_and_gives_triton_its_gpus_models_and_engine_cache():
    for command in (["docker", "compose"], ["docker-compose"]):
        version = [*command, "version"]
        if shutil.which(command[0]) and not subprocess.run(version, capture_output=True).returncode:
            break
    else:
        pytest.skip("needs Docker Compose")
    command += ["--file", COMPOSE, "config", "--format", "json"]
    environment = os.environ | {"PATHEMBED_REPOSITORY": ""}
    services = json.loads(subprocess.check_output(command, env=environment))["services"]
    (gpus,) = services["triton"]["deploy"]["resources"]["reservations"]["devices"]
    assert (gpus["driver"], gpus["capabilities"]) == ("nvidia", ["gpu"])
    mounts = {it["target"]: it for service in services.values() for it in service["volumes"]}
    assert Path(mounts["/models"]["source"]) == ROOT / "model_repository"
    assert mounts[str(Path(ENGINE_CACHE).parent)]["type"] == "volume"
    assert Path(mounts[services["milvus"]["environment"]["ETCD_CONFIG_PATH"]]["source"]).is_file()


@pytest.mark.parametrize(
    ("listed", "passes"),
    [
        ("7.0, Tesla V100-SXM2-16GB", False),
        ("6.0, Tesla P100-PCIE-16GB\n7.0, Tesla V100-SXM2-16GB", False),
        ("7.0, Tesla V100-SXM2-16GB\n7.5, Tesla T4", True),
        ("10.0, NVIDIA B200", True),
    ],
)
def test_triton_starts_only_on_a_gpu_that_it_supports(tmp_path, listed, passes):
    services = yaml.safe_load(COMPOSE.read_text())["services"]
    check = services["gpu-check"]
    assert services["triton"]["depends_on"]["gpu-check"]["condition"].endswith("successfully")
    assert check["deploy"] == services["triton"]["deploy"]
    script, mounted, _ = check["volumes"][0].split(":")
    assert check["entrypoint"] == ["sh", mounted]
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listed}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = ["sh", COMPOSE.parent / script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode == 0) == passes
    assert ("7.5 or more" in done.stderr and listed in done.stderr) != passes
