"""Listing the slides of a DICOMweb server, and fetching their headers and frames as stored."""

import hashlib
import logging
import math
import os
import re
import string
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

from pathembed.errors import Message, RemoteError, SlideError, UsageError
from pathembed.remote.address import Address
from pathembed.remote.servers import (
    CUT_SHORT,
    REQUESTS_AT_ONCE,
    RETRIES,
    asking,
    changed_error,
    in_parallel,
    timeout_s,
)
from pathembed.remote.stores import Stat

WHOLE_SLIDE = "1.2.840.10008.5.1.4.1.1.77.1.6"
SERIES_PATH = re.compile(r"(?:(.*)/)?studies/([0-9.]+)/series/([0-9.]+)")
_UID = re.compile(r"[0-9]+(\.[0-9]+)*")
_CLASS, _INSTANCE, _STUDY, _SERIES = "00080016", "00080018", "0020000D", "0020000E"
_MODALITIES, _SERIES_COUNT = "00080061", "00201206"
_PATIENT, _CONTAINER = "00100020", "00400512"
_OPTICAL_PATHS, _PROFILE = "00480105", "00282000"
_FRAMES, _ROWS, _COLUMNS = "00280008", "00280010", "00280011"
# Any other wish lets the server compress the frames anew, which changes their pixels.
_AS_STORED = (("application/octet-stream", "*"),)
_SYNTAX = re.compile(rb'transfer-syntax="?([0-9.]+)')
_SYNTAX_OF_TYPE = {
    b"image/jpeg": b"1.2.840.10008.1.2.4.50",
    b"image/jp2": b"1.2.840.10008.1.2.4.90",
    b"application/octet-stream": b"1.2.840.10008.1.2.1",
}
_IF_DENIED = "Put the login in ~/.netrc, or a bearer token in PATHEMBED_DICOMWEB_TOKEN."
_latest = threading.local()
Record = dict[str, Any]


class WebSeries(Address):
    """One slide on a DICOMweb server, at `.../studies/UID/series/UID`.

    An instance never changes, so as a file the series holds a hash of its instances' UIDs.
    """

    def is_dir(self) -> bool:
        return False

    def _get(self, start: int, stop: int) -> tuple[Stat, bytes]:
        content = hashlib.sha256(" ".join(sorted(self.instances)).encode()).hexdigest()
        return Stat(len(content), content), content.encode()[start:stop]

    @contextmanager
    def _asking(self) -> Iterator[tuple[Any, str, str]]:
        """The client, and the UIDs of the study and the series."""
        match = SERIES_PATH.fullmatch(self.key)
        assert match
        with asking(self, _IF_DENIED):
            yield _client_of(replace(self, key=match[1] or "")), match[2], match[3]

    @cached_property
    def instances(self) -> dict[str, int]:
        """How many pixels each of its images has, by UID."""
        with self._asking() as (client, study, series):
            found = _all_pages(partial(client.search_for_instances, study, series), _INSTANCE)
            if not found:
                raise RemoteError.of_status(404, f"{self} is not on its server. Check the address.")
            images = {
                uid: math.prod(int(_value(record, tag) or 1) for tag in (_FRAMES, _ROWS, _COLUMNS))
                for uid, record in found.items()
                if _value(record, _CLASS) in (WHOLE_SLIDE, "")
            }
        if not images:
            raise SlideError(f"{self} is DICOM, but not a whole-slide image. Leave it out.")
        return images

    def names(self) -> tuple[str, str]:
        """The slide's id on its label, and its patient's. Searches need not return them."""
        smallest = min(self.instances, key=self.instances.__getitem__)
        with self._asking() as (client, study, series):
            header = client.retrieve_instance_metadata(study, series, smallest)
        return _value(header, _CONTAINER), _value(header, _PATIENT)

    def headers(self) -> list[Record]:
        """The attributes of all its instances, in DICOM's JSON."""
        with self._asking() as (client, study, series):
            headers: list[Record] = client.retrieve_series_metadata(study, series)
        if not self.instances.keys() <= {_value(header, _INSTANCE) for header in headers}:
            raise changed_error(self)
        return headers

    def icc_profile(self, header: Record) -> bytes | None:
        """The colour profile that a header links to. The login goes to no other host."""
        link = header[_OPTICAL_PATHS]["Value"][0][_PROFILE].get("BulkDataURI")
        if not link:
            return None
        with self._asking() as (client, _, _):
            url = f"{client.base_url}/studies/{link.rpartition('/studies/')[2]}"
            return bytes(client.retrieve_bulkdata(url, ("application/octet-stream",))[0])

    def frames(self, header: Record, indices: Sequence[int]) -> tuple[bytes, list[bytes]]:
        """The transfer syntax and the bytes of frames, which count from 0 and are in order."""
        instance, numbers = _value(header, _INSTANCE), [index + 1 for index in indices]
        with self._asking() as (client, study, series):
            frames = client.retrieve_instance_frames(study, series, instance, numbers, _AS_STORED)
            kind, body = _latest.reply.headers["Content-Type"], _latest.reply.content
        _latest.reply = None
        # The client takes whatever follows the last boundary for a whole frame.
        boundary = re.search(r'boundary="?([^";]+)', kind)
        is_whole = boundary and body[-256:].rstrip().endswith(f"--{boundary[1]}--".encode())
        if not is_whole or len(frames) != len(numbers):
            raise RemoteError(f"{self} cannot be read: {CUT_SHORT}")
        described = body[:2048].partition(b"\r\n\r\n")[0] + b" " + kind.encode()
        stated = _SYNTAX.search(described)
        implied = (syntax for name, syntax in _SYNTAX_OF_TYPE.items() if name in described)
        return stated[1] if stated else next(implied, b""), list(map(bytes, frames))


def slides_on(root: Address | Path, studies: Sequence[str] = ()) -> list[Address]:
    """The slide series on the server, or those of the `studies` with these UIDs."""
    if not isinstance(root, Address) or not root.is_web or root.query:
        raise UsageError(
            Message("{dicomweb} takes a service's root, such as https://pacs.example/dicom-web.")
        )
    if wrong := [study for study in studies if not _UID.fullmatch(study)]:
        raise UsageError(Message("{studies} takes a StudyInstanceUID, not {!r}.", wrong[0]))

    def listed(study: str | None) -> list[Address]:
        with asking(root, _IF_DENIED):
            search = partial(_client_of(root).search_for_series, study, fields=[_STUDY])
            # These come first, so that a slide which arrives meanwhile is no disagreement.
            least, known = _least_slides(root, study), set() if study else _some_series(root)
            found = _all_pages(partial(search, search_filters={"Modality": "SM"}), _SERIES)
        if not found:
            place = f"The study {study} on {root}" if study else root
            raise SlideError(f"{place} has no slide series (modality SM).")
        if len(found) < least or not known <= found.keys():
            raise SlideError(
                Message(
                    "{} lists only {} of its slides{}. Lift its limit, which in Orthanc is "
                    "LimitFindResults{}.",
                    root,
                    len(found),
                    f" in the study {study}" if study else "",
                    "" if study else Message(", or name the studies with {studies}"),
                )
            )
        places = ((study or _value(record, _STUDY), uid) for uid, record in found.items())
        return [WebSeries(*astuple(root / "studies" / at / "series" / uid)) for at, uid in places]

    wanted: Sequence[str | None] = list(dict.fromkeys(studies)) or [None]
    return [series for found in in_parallel(listed, wanted) for series in found]


def _least_slides(root: Address, study: str | None) -> int:
    """How many slides the server's counts for its studies promise."""
    filters = {"StudyInstanceUID": study} if study else {"ModalitiesInStudy": "SM"}
    search = partial(_client_of(root).search_for_studies, search_filters=filters)
    least = 0
    for record in _all_pages(search, _STUDY).values():
        modalities = record.get(_MODALITIES, {}).get("Value", ())
        least += (
            int(_value(record, _SERIES_COUNT) or 1) if modalities == ["SM"] else "SM" in modalities
        )
    return least


def _some_series(root: Address) -> set[str]:
    """Those that narrower searches find, and so a whole list must have.

    Orthanc's limit ends a list without a sign, and no offset reaches beyond it.
    """

    def of_patients_ending_in(last: str) -> list[Record]:
        # The client would write the wildcard as %2A, which Orthanc takes for text.
        url = f"{root.url}/series?Modality=SM&PatientID=*{last}"
        accept = {"Accept": "application/dicom+json"}
        reply = _session_of(root).get(url, headers=accept, timeout=timeout_s())
        # Some servers take no wildcards.
        return list(reply.json()) if reply.status_code == 200 and reply.content else []

    found = in_parallel(of_patients_ending_in, string.hexdigits)
    return {_value(record, _SERIES) for records in found for record in records}


def _all_pages(search: Callable[..., list[Record]], key: str) -> dict[str, Record]:
    """The client's own paging would never end on a server that ignores the offset."""
    found, offset = dict[str, Record](), 0
    while page := search(offset=offset or None):
        before, offset = len(found), offset + len(page)
        found |= {_value(record, key): record for record in page}
        if len(found) == before:
            break
    return found


def _value(record: Record, tag: str) -> str:
    if not isinstance(record, dict):
        raise RemoteError("That address is no DICOMweb service. Orthanc's ends in /dicom-web.")
    return str((record.get(tag, {}).get("Value") or [""])[0] or "").strip()


def _client_of(root: Address) -> Any:
    """The client that wsidicom's wraps. That one lists no series, and may ask for transcoding."""
    from dicomweb_client import DICOMwebClient

    # It logs a warning for every page that is not the last.
    logging.getLogger("dicomweb_client").setLevel(logging.ERROR)
    client = DICOMwebClient(root.url, _session_of(root), timeout=timeout_s(), permissive_uid=True)
    client.set_http_retry_params(max_attempts=RETRIES + 1, wait_exponential_multiplier=50)
    return client


def _session_of(root: Address) -> Any:
    return _session(root.url, root.login, os.environ.get("PATHEMBED_DICOMWEB_TOKEN"))


@lru_cache(maxsize=16)
def _session(url: str, login: tuple[str, str] | None, token: str | None) -> Any:
    from requests import Session
    from requests.adapters import HTTPAdapter

    session = Session()
    session.auth, session.hooks = login, {"response": [_remember]}
    if token and not login:
        session.headers["Authorization"] = f"Bearer {token}"
    session.mount(url, HTTPAdapter(pool_maxsize=2 * REQUESTS_AT_ONCE, max_retries=1))
    return session


def _remember(reply: Any, **_: object) -> None:
    """The client hands on neither a reply's headers nor its end."""
    _latest.reply = reply
