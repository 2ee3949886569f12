import os
from functools import partial
from pathlib import Path

import pytest

from pathembed.embedding.embed import embed
from tests.support import remote
from tests.support.models import tiny_entry
from tests.support.slides import tissue_image, write_svs


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    if not remote.MINIO:
        pytest.skip("needs MinIO: see docs/contributing.md")
    with remote.minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def start_orthanc(tmp_path_factory):
    if not (remote.ORTHANC and Path(remote.DICOMWEB_PLUGIN).exists()):
        pytest.skip("needs Orthanc with its DICOMweb plugin: see docs/contributing.md")
    return partial(remote.orthanc, tmp_path_factory.mktemp("orthanc"))


@pytest.fixture(autouse=True)
def no_credentials(monkeypatch, tmp_path):
    """None of the user's own are found, and no cloud's metadata service is asked for any."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "CLOUDSDK_CONFIG", "NETRC"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")


@pytest.fixture
def relay(minio, no_credentials, monkeypatch):
    """What `s3://` and `gs://` lead to, with the key of the private bucket at hand."""
    with remote.Relay(minio.url) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
        monkeypatch.setenv("GOOGLE_BASE_URL", relay.url)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", remote.KEY)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", remote.SECRET)
        yield relay
    assert remote.staged_slides() == []


@pytest.fixture
def put(minio, relay, tmp_path):
    """Upload a file or a folder under a prefix of this test's own, and give its address."""

    def put(path, bucket="private", name=None):
        return minio.upload(path, f"s3://{bucket}/{tmp_path.name}/{name or path.name}")

    return put


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return tiny_entry(tmp_path_factory.mktemp("models")).path.parent


@pytest.fixture(scope="session")
def run(models):
    """`embed` with a tiny model, exactly and without an index."""
    return partial(embed, encoder="tiny", precision="fp32", index=False, repository=models)


@pytest.fixture(scope="session")
def slides(tmp_path_factory):
    """Three slides that are too large to be fetched whole for their digests."""
    folder = tmp_path_factory.mktemp("disk") / "slides"
    for seed, name in enumerate("abc"):
        path = write_svs(folder / f"{name}.svs", tissue_image(2500, 1900, seed))
        assert path.stat().st_size > 2**19
    return folder


@pytest.fixture(scope="session")
def from_disk(slides, run):
    run(slides, slides.with_name("atlas"))
    return remote.contents_of(slides.with_name("atlas"))
