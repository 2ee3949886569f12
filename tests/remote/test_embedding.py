"""`embed` and the other commands, on slides in MinIO."""

import json
import shutil
import ssl
import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from signal import SIGINT, SIGTERM
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np
import pytest
import tifffile
import trustme
from PIL import Image
from starlette.testclient import TestClient

import pathembed
from pathembed.errors import InstallationError, SlideError
from pathembed.remote import stores
from pathembed.slides.inputs import resolve_inputs
from pathembed.store.collection import Collection
from pathembed.store.maintenance import info, reindex
from pathembed.store.pixels import open_stored
from pathembed.store.relinking import relink
from pathembed.web.app import create_app
from tests.support.commands import finish, start
from tests.support.remote import KEY, SECRET, Relay, all_bytes, contents_of, staged_slides
from tests.support.slide_formats import write_dicom, write_scn, write_tiff
from tests.support.slides import glass_image, tissue_image, tissue_texture, write_svs

pytestmark = pytest.mark.isolated


def reasons(report):
    return {failure.path.rpartition("/")[2]: failure.reason for failure in report.failed}


def test_a_bucket_gives_the_same_collection_as_a_disk(tmp_path, put, relay, run):
    folder, pixels = tmp_path / "disk", tissue_image(1200, 1000)
    write_svs(folder / "2024" / "same.svs", pixels)
    write_svs(folder / "2025" / "same.svs", pixels[::-1])
    write_svs(folder / "müller #1 (50%).svs", pixels[:, ::-1])
    write_dicom(folder / "series", pixels, suffix="")
    write_scn(folder / "leica.scn", pixels, (256, 256))
    Image.fromarray(tissue_texture(150, 150)).save(folder / "2024" / "patch.png")
    write_tiff(folder / "patch.tif", tissue_texture(150, 150, 1), tile=None)
    (folder / "torn.svs").write_bytes((folder / "2024" / "same.svs").read_bytes()[:3000])
    (folder / "notes.txt").write_text("not a slide")
    local, remote = run(folder, tmp_path / "local"), run(put(folder) + "/", tmp_path / "remote")
    assert remote.embedded == local.embedded == 7 and list(reasons(remote)) == ["torn.svs"]
    assert contents_of(tmp_path / "remote") == contents_of(tmp_path / "local")
    assert SECRET.encode() not in all_bytes(tmp_path / "remote")
    assert run(put(folder), tmp_path / "remote").skipped == 7


def test_only_the_tissue_is_fetched_and_only_once(tmp_path, put, relay, run):
    pixels = glass_image(9600, 4800)
    pixels += np.random.default_rng(0).integers(0, 12, pixels.shape, np.uint8)
    pixels[480:4320, 480:6240] = np.tile(tissue_texture(1920, 1920), (2, 3, 1))
    path = write_svs(tmp_path / "a.svs", pixels, levels=(1, 4, 16))
    assert run(put(path), tmp_path / "atlas", workers=3).tiles > 400
    coords = next(iter(contents_of(tmp_path / "atlas").values()))[-2]
    corners = [(x + dx, y + dy) for x, y in coords for dx in (0, 223) for dy in (0, 223)]
    with tifffile.TiffFile(path) as tiff:
        base, overview = tiff.pages[0].databytecounts, tiff.pages[2].databytecounts
    needed = sum(base[at] for at in {y // 240 * 40 + x // 240 for x, y in corners}) + sum(overview)
    assert needed < relay.bytes_sent() < 1.1 * needed < 0.9 * path.stat().st_size
    assert len(relay.requests) < len(coords) / 4


def test_a_changed_object_is_noticed_by_its_etag(tmp_path, slides, put, relay, run):
    address, atlas = put(slides), tmp_path / "atlas"
    run(address, atlas)
    relay.requests.clear()
    assert run(address, atlas).skipped == 3
    assert not any(".svs" in path for path, _ in relay.requests)
    # Its size stays, and so do the parts that its digest samples.
    content = (slides / "a.svs").read_bytes()
    (tmp_path / "a.svs").write_bytes(content[:200_000] + b"\0" + content[200_001:])
    put(tmp_path / "a.svs", name="slides/a.svs")
    with pytest.raises(SlideError, match="has changed since it was embedded"):
        open_stored(Collection(atlas).slides()[0])
    assert run(address, atlas, dry_run=True).skipped == 2


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (403, "403 Forbidden"),
        (503, "503 Service Unavailable"),
        ("hang", "no answer in time"),
        ("cut", "cut short"),
        ("whole", "range requests"),
    ],
)
@pytest.mark.parametrize("when", [pytest.param("first", marks=pytest.mark.slow), "tiles"])
def test_a_fault_costs_one_slide_until_the_next_run(
    tmp_path, slides, from_disk, put, relay, run, monkeypatch, fault, cause, when
):
    # A signature would cover the range that the relay drops.
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    address, atlas = put(slides, "public"), tmp_path / "atlas"
    if when == "tiles":
        run(address, tmp_path / "plan", dry_run=True)
    # The requests of a dry run are those that come before the tiles.
    spared = iter([None for path, _ in relay.requests if "b.svs" in path])
    relay.fault = lambda path: next(spared, fault) if "b.svs" in path else None
    monkeypatch.setenv("PATHEMBED_REMOTE_TIMEOUT", "1")
    report = run(address, atlas)
    assert list(reasons(report)) == ["b.svs"] and cause in reasons(report)["b.svs"]
    assert contents_of(atlas) == {name: from_disk[name] for name in "ac"}
    relay.fault = lambda path: None
    monkeypatch.delenv("PATHEMBED_REMOTE_TIMEOUT")
    assert run(address, atlas).embedded == 1
    assert contents_of(atlas) == from_disk and not info(atlas).failed


def test_a_passing_fault_costs_nothing(tmp_path, slides, from_disk, put, relay, run):
    faults = iter([None, 503, None, None, "cut", None, None, None, 503, 503, None, None, "cut"])
    relay.fault = lambda path: next(faults, None) if ".svs" in path else None
    assert not run(put(slides), tmp_path / "atlas").failed
    assert contents_of(tmp_path / "atlas") == from_disk


def test_a_series_is_not_embedded_without_a_level_that_was_withheld(tmp_path, put, relay, run):
    base, _ = write_dicom(tmp_path / "disk" / "series", tissue_image(2000, 2000), mpp=0.125)
    address, atlas = put(tmp_path / "disk"), tmp_path / "atlas"
    relay.fault = lambda path: 403 if base.name in path else None
    assert list(reasons(run(address, atlas))) == ["series"] and not contents_of(atlas)
    relay.fault = lambda path: None
    assert run(address, atlas).embedded == 1 and not info(atlas).failed


def test_signed_addresses_in_a_table_leave_no_trace(
    tmp_path, slides, from_disk, put, minio, relay, models
):
    put(slides)
    sign = partial(minio.client_of(relay.url).generate_presigned_url, "get_object")
    keys = [f"{tmp_path.name}/slides/{name}" for name in ("a.svs", "b.svs", "c.svs", "gone.png")]
    urls = [sign({"Bucket": "private", "Key": key}) for key in keys]
    (table := tmp_path / "table.csv").write_text("\n".join(["path", *urls]))
    secrets = [KEY, *(parse_qs(urlsplit(url).query)["Signature"][0][:8] for url in urls)]
    atlas, options = (
        tmp_path / "atlas",
        ["--encoder", "tiny", "--precision", "fp32", "--repository", models],
    )
    for fault, failed in ((503, 2), (None, 1)):
        relay.fault = lambda path, fault=fault: fault if "b.svs" in path else None
        command = start("embed", table, "-c", atlas, "--metadata", table, *options)
        output, messages = command.communicate()
        assert len(json.loads(output)["failed"]) == failed, messages
        written = unquote(output + messages + all_bytes(atlas).decode("latin-1"))
        assert not [secret for secret in secrets if secret in written]
    assert contents_of(atlas) == from_disk
    with pytest.raises(SlideError, match=r"403 Forbidden.*signed address"):
        open_stored(Collection(atlas).slides()[0])


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_public_bucket_needs_no_credentials(
    tmp_path, slides, from_disk, put, run, monkeypatch, scheme
):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    public, private = (scheme + put(slides, bucket)[2:] for bucket in ("public", "private"))
    report = run([public, private + "/"], tmp_path / "atlas")
    assert contents_of(tmp_path / "atlas") == from_disk
    assert "403 Forbidden. Check your" in reasons(report)["slides"]


def test_a_profile_is_used_and_can_be_passed_over(tmp_path, slides, put, monkeypatch):
    public, private = (put(slides / "a.svs", bucket) for bucket in ("public", "private"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    profile = "[{}]\naws_access_key_id={}\naws_secret_access_key={}\n".format
    profiles = profile("lab", KEY, SECRET) + profile("old", KEY, "expired")
    (tmp_path / "AWS_SHARED_CREDENTIALS_FILE").write_text(profiles)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    pathembed.open_slide(private).close()
    for name, cause in (("typo", "credentials cannot be loaded"), ("old", "AWS_SKIP_SIGNATURE")):
        monkeypatch.setenv("AWS_PROFILE", name)
        with pytest.raises(SlideError, match=cause):
            pathembed.open_slide(public)
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    pathembed.open_slide(public).close()


def test_googles_default_credentials_are_sent(relay, monkeypatch):
    expiry = datetime.now(UTC) + timedelta(hours=1)
    credentials = SimpleNamespace(token="a-token", expiry=expiry, refresh=lambda request: None)
    monkeypatch.setattr("google.auth.default", lambda scopes: (credentials, None))
    relay.fault = lambda path: 401
    with pytest.raises(SlideError, match="Check your Google credentials"):
        pathembed.open_slide("gs://private/a.svs")
    assert relay.authorizations == {"Bearer a-token"}


def test_https_needs_a_trusted_certificate(tmp_path, slides, put, minio, monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    secure = Relay(minio.url)
    secure.socket = context.wrap_socket(secure.socket, server_side=True)
    folder = put(slides, "public").replace("s3:/", secure.url.replace("http", "https"))
    with secure:
        with pytest.raises(SlideError, match="certificate is not trusted"):
            pathembed.open_slide(f"{folder}/a.svs")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
        with pathembed.open_slide(f"{folder}/b.svs") as slide:
            assert slide.width_px == 2500


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_web_servers_index_is_a_folder(tmp_path, slides, from_disk, put, relay, run):
    """Python's server lists the files, and sends whoever wants one on to MinIO."""
    files = put(slides.parent / "slides", "public").replace("s3:/", relay.url)

    class Index(SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/" or "again" in self.path:
                self.send_response(200)
                self.send_header("Content-Type", "text/html")
                self.end_headers()
                return self.wfile.write(b'<a href="again/"><a href="slides/a.svs?download=1">')
            if not self.path.endswith(".svs"):
                return super().do_GET()
            self.send_response(302)
            self.send_header("Location", f"{files}/{self.path.rpartition('/')[2]}")
            self.end_headers()

    with serving(partial(Index, directory=slides.parent)) as url:
        assert not run(f"{url}/slides", tmp_path / "atlas").failed
        assert run(f"{url}/slides/", tmp_path / "atlas").skipped == 3
        report = run(url, tmp_path / "atlas")
        assert report.skipped == 3 and "index of the folder above" in reasons(report)["again"]
    assert contents_of(tmp_path / "atlas") == from_disk


def test_shards_agree_although_one_meets_a_fault(tmp_path, slides, put, relay, run):
    for name in "abcd":
        write_tiff(tmp_path / f"{name}.tiff", tissue_image(700, 700, ord(name)))
        address = put(tmp_path / f"{name}.tiff").rpartition("/")[0]
    run(address, tmp_path / "atlas", shard="0/2")
    relay.fault = lambda path: 403 if "a.tiff" in path else None
    assert not run(address, tmp_path / "atlas", shard="1/2").failed
    reindex(tmp_path / "atlas")
    assert list(contents_of(tmp_path / "atlas")) == list("abcd")


def test_shards_agree_although_one_cannot_tell_a_patch_from_a_slide(tmp_path, put, relay, run):
    (folder := tmp_path / "disk" / "n").mkdir(parents=True)
    for number in range(4):
        write_tiff(folder / f"{number}.tif", tissue_texture(64, 64, number), tile=None)
    address = put(folder.parent)
    run(address, tmp_path / "atlas", shard="0/2")
    relay.fault = lambda path: 403 if "2.tif" in path else None
    run(address, tmp_path / "atlas", shard="1/2")
    reindex(tmp_path / "atlas")
    assert len(contents_of(tmp_path / "atlas")) == 4


def test_an_uncompressed_slide_is_told_from_another_without_being_fetched(
    tmp_path, put, relay, run
):
    (folder := tmp_path / "disk").mkdir()
    for seed, name in enumerate("ab"):
        pixels = glass_image(4096, 4096)
        pixels[256:1536, 256:2048] = tissue_texture(1792, 1280, seed)
        write_tiff(folder / f"{name}.tiff", pixels, levels=(1, 16))
    run(put(folder), atlas := tmp_path / "atlas")
    assert relay.bytes_sent() < 0.3 * 2 * (folder / "a.tiff").stat().st_size
    (folder / "a.tiff").rename(folder / "c.tiff")
    (folder / "b.tiff").rename(folder / "a.tiff")
    assert "belongs to" in run(folder / "a.tiff", atlas, dry_run=True).failed[0].reason
    (folder / "a.tiff").rename(folder / "b.tiff")
    (folder / "c.tiff").rename(folder / "a.tiff")
    assert relink(folder, atlas).embedded == 2 and run(folder, atlas).skipped == 2


def test_a_damaged_upload_is_not_taken_for_the_slide(tmp_path, slides, put, run):
    content = (slides / "a.svs").read_bytes()
    (tmp_path / "a.svs").write_bytes(content[:200_000] + bytes(1000) + content[201_000:])
    run(slides / "a.svs", tmp_path / "atlas")
    assert "a different file" in reasons(run(put(tmp_path / "a.svs"), tmp_path / "atlas"))["a.svs"]


def test_a_table_of_series_in_one_folder_reads_each_header_once(tmp_path, put, relay):
    files = [write_dicom(tmp_path / "flat", glass_image(64, 64))[0] for _ in range(10)]
    address = put(tmp_path / "flat")
    (tmp_path / "table.csv").write_text(
        "\n".join(["path", *(f"{address}/{it.name}" for it in files)])
    )
    assert len(resolve_inputs([tmp_path / "table.csv"]).sources) == 10
    assert len(relay.requests) <= 2 + 10 + 20


@pytest.mark.parametrize(("stop", "staged"), [(SIGINT, 0), (SIGINT, 2), (SIGTERM, 2)])
def test_a_run_that_waits_for_a_server_can_be_stopped(
    tmp_path, slides, put, relay, models, monkeypatch, stop, staged
):
    waiting = threading.Event()

    def fault(path):
        if ".svs" in path and len(list(tmp_path.glob("cache/staging/.*"))) >= staged:
            waiting.set()
            return "hang"

    relay.fault = fault
    monkeypatch.setenv("PATHEMBED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PATHEMBED_REMOTE_TIMEOUT", "3000")
    options = ["--encoder", "tiny", "--repository", models, "--no-index"]
    command = start("embed", put(slides), "-c", tmp_path / "atlas", *options)
    try:
        assert waiting.wait(120)
        command.send_signal(stop)
        assert "Traceback" not in command.communicate(timeout=120)[1]
    finally:
        command.kill()
    assert not list(tmp_path.glob("cache/staging/.*"))


def test_ray(tmp_path, slides, from_disk, put, run, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert not run(put(slides), tmp_path / "atlas", ray="local").failed
    assert contents_of(tmp_path / "atlas") == from_disk


def test_slides_wait_for_room_in_the_staging_cache(tmp_path, put, relay, run, monkeypatch):
    (folder := tmp_path / "disk").mkdir()
    paths = [
        write_scn(folder / f"{n}.scn", tissue_image(2400, 1400, n), (256, 256)) for n in range(6)
    ]
    largest, most_at_once = max(path.stat().st_size for path in paths), []
    relay.fault = lambda path: most_at_once.append(len(staged_slides()))
    for room in (2, 1):
        monkeypatch.setenv("PATHEMBED_STAGING_GB", f"{(room + 0.1) * largest / 1e9:.9f}")
        for dry_run in (True, False):
            most_at_once.clear()
            assert run(put(folder), tmp_path / str(room), dry_run=dry_run).embedded == 6
            assert max(most_at_once) == room and not staged_slides()


def test_relink_follows_slides_into_a_bucket_and_back(tmp_path, slides, put, run):
    folder, atlas = shutil.copytree(slides, tmp_path / "disk"), tmp_path / "atlas"
    run(folder, atlas)
    address = put(folder)
    shutil.rmtree(folder)
    assert finish(start("relink", address, "-c", atlas))["embedded"] == 3
    assert Collection(atlas).slides()[0].path == f"{address}/a.svs"
    open_stored(Collection(atlas).slides()[0]).close()
    assert run(address, atlas).skipped == 3
    run(address, other := tmp_path / "other")
    assert relink(slides, other).embedded == 3
    open_stored(Collection(other).slides()[0]).close()
    assert run(slides, other).skipped == 3
    assert run(address, other).skipped == 3


def test_the_viewer_and_a_query_read_remote_slides(tmp_path, slides, put, relay, run, models):
    address, answers = put(slides), []
    for name, place in (("local", slides), ("remote", address)):
        run(place, atlas := tmp_path / name, index=True)
        query = ["search", f"{place}/b.svs", "-c", atlas, "--repository", models, "-k", 2]
        hits = [(hit["slide_id"], round(hit["score"], 4)) for hit in finish(start(*query))]
        app = create_app(atlas, repository=models, token="t" * 32)
        with TestClient(
            app, "http://127.0.0.1", headers={"Authorization": f"Bearer {'t' * 32}"}
        ) as page:
            picture = page.get("/api/picture", params={"slide": "b", "region": "900,700,512,512"})
            assert picture.status_code == 200, picture.text
            answers.append((hits, picture.content))
            relay.requests.clear()
            for given in (f"{address}/a.svs", f"{relay.url}/public/a.svs"):
                replies = [
                    page.get("/api/picture", params={"slide": given}),
                    page.post("/api/search", data={"slide": given}),
                    page.post("/api/search", data={"image": given}),
                    page.post("/api/search", files={"image": (given, given.encode())}),
                ]
                assert all(reply.is_client_error for reply in replies) and not relay.requests
    assert answers[0] == answers[1] and hits[0][0] == "b"


def test_without_the_extra_the_line_to_install_it_is_given(tmp_path, relay, run, monkeypatch):
    monkeypatch.setattr(stores, "find_spec", lambda name: None)
    with pytest.raises(InstallationError, match="pip install obstore boto3 google-auth"):
        run("s3://private/slides/", tmp_path / "atlas")
    assert not (tmp_path / "atlas").exists()
