"""`embed --dicomweb`, against Orthanc."""

import os
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ImageCms
from pydicom import Dataset, dcmread
from pydicom.uid import ExplicitVRLittleEndian, JPEG2000Lossless, generate_uid

import pathembed
from pathembed.errors import SlideError
from pathembed.remote import dicomweb
from pathembed.remote.locations import locate
from pathembed.store.collection import Collection
from pathembed.store.maintenance import info
from pathembed.store.pixels import open_stored
from pathembed.store.relinking import relink
from tests.remote.test_reading import PIXELS, seen_by
from tests.support.commands import finish, start
from tests.support.remote import PASSWORD, USER, Relay, all_bytes, contents_of, staged_slides
from tests.support.slide_formats import concatenate, make_sparse, write_dicom
from tests.support.slides import tissue_image

pytestmark = pytest.mark.isolated
LOSSLESS = {
    "photometric": "RGB",
    "encoding": (
        JPEG2000Lossless,
        partial(imagecodecs.jpeg2k_encode, codecformat="j2k", reversible=True, mct=False),
    ),
}


@pytest.fixture
def orthanc(start_orthanc):
    with start_orthanc() as server:
        yield server
    assert staged_slides() == []


def service_of(server):
    return f"{server.url}/dicom-web".replace("//", f"//{USER}:{PASSWORD}@")


def slides_on(service, studies=()):
    return dicomweb.slides_on(locate(service), studies)


def tiles_of(folder):
    return [content[2:] for content in contents_of(folder).values()]


def add_slides(server, folder, names, size=(900, 700)):
    """Upload a series for each name, and give the UIDs of their studies."""
    studies = []
    for seed, name in enumerate(names):
        ids = {"ContainerIdentifier": name, "PatientID": f"patient {name}"}
        files = write_dicom(folder / f"{name}{seed}", tissue_image(*size, seed), **ids)
        server.upload(files)
        studies.append(dcmread(files[0]).StudyInstanceUID)
    return studies


def test_ways_of_storing_frames_give_the_pixels_of_the_files(tmp_path, orthanc):
    profile = Dataset()
    profile.OpticalPathIdentifier = "0"
    profile.ICCProfile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    raw = {"photometric": "RGB", "encoding": (ExplicitVRLittleEndian, np.ndarray.tobytes)}
    kinds = {
        "lossless": (LOSSLESS, None),
        "raw": (raw, None),
        "planes": ({"before": [PIXELS // 2 + 100]}, None),
        "profile": ({"OpticalPathSequence": [profile]}, None),
        "sparse": ({}, partial(make_sparse, left_out=[25], height_of=lambda frame: frame % 2)),
        "concatenated": ({}, concatenate),
    }
    for name, (options, rewrite) in kinds.items():
        base, _ = write_dicom(tmp_path / name, PIXELS, **options)
        if rewrite:
            rewrite(base)
        orthanc.upload((tmp_path / name).iterdir())
        (address,) = slides_on(service_of(orthanc), [dcmread(base).StudyInstanceUID])
        opener = partial(pathembed.open_slide, icc=True)
        with opener(base) as local, opener(address) as remote:
            assert seen_by(remote) == seen_by(local), name
            assert remote._reader.icc_profile() == local._reader.icc_profile()


def test_ids_come_from_the_series(tmp_path, orthanc, run, models):
    studies = add_slides(orthanc, tmp_path, ["a", "rescanned", "rescanned", "Unknown"])
    atlas, service = tmp_path / "atlas", service_of(orthanc)
    options = ["--encoder", "tiny", "--repository", models, "--no-index"]
    command = start("embed", "--dicomweb", service, "--study", studies[0], "-c", atlas, *options)
    assert finish(command)["embedded"] == 1
    (table := tmp_path / "cases.csv").write_text("slide_id,case_id\na,pseudonym\n")
    pathembed.update_metadata(atlas, table)
    report = run([], atlas, dicomweb=service)
    assert (report.embedded, report.skipped) == (3, 1)
    uids = [
        dcmread(next(folder.iterdir())).SeriesInstanceUID
        for folder in sorted(tmp_path.glob("[Ur]*"))
    ]
    assert {slide.slide_id: slide.case_id for slide in Collection(atlas).slides()} == {
        "a": "pseudonym",
        uids[0]: "patient Unknown",
        f"rescanned_{uids[1]}": "patient rescanned",
        f"rescanned_{uids[2]}": "patient rescanned",
    }
    assert PASSWORD.encode() not in all_bytes(atlas)
    with pytest.raises(SlideError, match=r"The study 1\.2\.3 on .* has no slide series"):
        run([], atlas, dicomweb=service, studies="1.2.3")


def test_a_list_that_the_server_cuts_short_is_refused(tmp_path, start_orthanc):
    with start_orthanc(LimitFindResults=3) as orthanc:
        studies = add_slides(orthanc, tmp_path, "0123456", size=(64, 64))
        with pytest.raises(SlideError, match=r"lists only \d of its slides.*LimitFindResults"):
            slides_on(service_of(orthanc))
        assert len(slides_on(service_of(orthanc), studies)) == 7


def test_a_study_that_the_server_cuts_short_is_refused(tmp_path, start_orthanc):
    with start_orthanc(LimitFindResults=3) as orthanc:
        for _ in range(5):
            ids = {"StudyInstanceUID": "1.2.3", "PatientID": "DOE-X"}
            orthanc.upload(write_dicom(tmp_path, PIXELS[:64, :64], **ids))
        for studies in ([], ["1.2.3"]):
            with pytest.raises(SlideError, match="lists only"):
                slides_on(service_of(orthanc), studies)
        with pytest.raises(SlideError, match="no DICOMweb service"):
            slides_on(service_of(orthanc).removesuffix("/dicom-web"))


def test_a_bearer_token_is_sent_and_not_shown(orthanc, monkeypatch):
    monkeypatch.setenv("PATHEMBED_DICOMWEB_TOKEN", "a-token")
    with Relay(orthanc.url) as relay, pytest.raises(SlideError, match="401") as caught:
        slides_on(f"{relay.url}/dicom-web")
    assert relay.authorizations == {"Bearer a-token"} and "a-token" not in str(caught.value)


def test_a_server_that_lists_in_pages_is_asked_for_them_all(tmp_path, orthanc):
    add_slides(orthanc, tmp_path, "0123456", size=(64, 64))
    with Relay(orthanc.url) as relay:
        relay.rewrite = lambda path: f"{path}&limit=2"
        assert len(slides_on(service_of(relay))) == 7
        assert any("offset=6" in path for path, _ in relay.requests)


def test_the_tutorials_cohort_gives_one_collection_from_anywhere(tmp_path, orthanc, put):
    """With the default encoder and options."""
    if "PATHEMBED_TUTORIAL" not in os.environ:
        pytest.skip("tests/test_isolated.py fetches the slides and the encoder for this")
    folder = Path(os.environ["PATHEMBED_TUTORIAL"])
    for path in (folder / "slides").iterdir():
        with pathembed.open_slide(path) as slide:
            ids = {"ContainerIdentifier": path.stem, "PatientID": f"case{path.stem[1:]}"}
            options = {"mpp": slide.mpp, **ids, **LOSSLESS}
        orthanc.upload(write_dicom(tmp_path / path.stem, tifffile.imread(path), **options))
    places = [folder / "slides"], [put(folder / "slides")], ["--dicomweb", service_of(orthanc)]
    contents = []
    for number, place in enumerate(places):
        atlas = tmp_path / f"atlas{number}"
        finish(start("embed", *place, "-c", atlas, "--metadata", folder / "cases.csv"))
        contents.append(contents_of(atlas))
    assert len(contents[0]) == 12 and contents[0] == contents[1] == contents[2]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        pytest.param(403, "403 Forbidden", marks=pytest.mark.slow),
        (503, "503 Service Unavailable"),
        pytest.param("hang", "no answer in time", marks=pytest.mark.slow),
        pytest.param("cut", "cut short", marks=pytest.mark.slow),
        ("cut quietly", "cut short"),
    ],
)
def test_a_fault_costs_one_slide_until_the_next_run(
    tmp_path, orthanc, run, monkeypatch, fault, cause
):
    studies, atlas = add_slides(orthanc, tmp_path / "disk", "abc"), tmp_path / "atlas"
    run(tmp_path / "disk", tmp_path / "local")
    with Relay(orthanc.url) as relay, monkeypatch.context() as patch:
        spoiled = {studies[0]: "/metadata", studies[1]: "/frames/"}
        relay.fault = lambda path: next(
            (fault for study, part in spoiled.items() if study in path and part in path), None
        )
        patch.setenv("PATHEMBED_REMOTE_TIMEOUT", "1")
        report = run([], atlas, dicomweb=service_of(relay))
        assert [cause in failure.reason for failure in report.failed] == [True, True], report.failed
        assert PASSWORD not in repr(report.failed) and list(contents_of(atlas)) == ["c"]
        relay.fault = lambda path: None
        patch.delenv("PATHEMBED_REMOTE_TIMEOUT")
        assert run([], atlas, dicomweb=service_of(relay)).embedded == 2
    assert tiles_of(atlas) == tiles_of(tmp_path / "local") and not info(atlas).failed


def test_a_stored_series_is_read_with_the_login_in_netrc_and_can_move(tmp_path, orthanc, run):
    add_slides(orthanc, tmp_path, "a")
    atlas = tmp_path / "atlas"
    with Relay(orthanc.url) as old_server:
        run([], atlas, dicomweb=service_of(old_server))
    assert relink(service_of(orthanc), atlas, dicomweb=True).embedded == 1
    (stored,) = Collection(atlas).slides()
    with pytest.raises(SlideError, match=r"401 Unauthorized.*netrc"):
        open_stored(stored)
    (tmp_path / "NETRC").write_text(f"machine 127.0.0.1 login {USER} password {PASSWORD}\n")
    with open_stored(stored) as slide:
        assert slide.read_region(300, 300, 64, 64, 64, 64).std() > 5
    level = dcmread(next((tmp_path / "a0").iterdir()))
    level.SOPInstanceUID = generate_uid()
    level.save_as(tmp_path / "added.dcm")
    orthanc.upload([tmp_path / "added.dcm"])
    with pytest.raises(SlideError, match="has changed since it was embedded"):
        open_stored(stored)
