"""Fetching and listing the objects of a bucket or a web server, through obstore."""

import base64
import os
import re
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import lru_cache
from html.parser import HTMLParser
from importlib.util import find_spec
from typing import Any
from urllib.parse import unquote, urljoin

from pathembed.errors import InstallationError, RemoteError
from pathembed.remote.servers import RETRIES, asking, timeout_s

_PACKAGES = {"s3": ("obstore", "boto3"), "gs": ("obstore", "google", "google.auth")}
_IF_DENIED = {
    "s3": "Check your AWS credentials. For a public bucket, set AWS_SKIP_SIGNATURE=true.",
    "gs": "Check your Google credentials. For a public bucket, set GOOGLE_SKIP_SIGNATURE=true.",
}
_WEB_IF_DENIED = (
    "Give a signed address that has not expired, or put the login in ~/.netrc. A collection "
    "stores neither."
)
_AMAZON = re.compile(r"https://s3(\.[\w-]+)?\.amazonaws\.com(\.cn)?")
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/devstorage.read_only"
_CONNECTING = threading.Lock()


@dataclass(unsafe_hash=True, repr=False)
class Url:
    """`key` is the path as it goes to the server. As text, it has no `query` and no `login`.

    A query may be what names the file, so `mark` has a hash of it, unless it is the signature of a
    slide's name.
    """

    scheme: str
    host: str
    key: str
    mark: str = ""
    query: str = field(default="", compare=False)
    login: tuple[str, str] | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"{self.url}#{self.mark}" if self.mark else self.url

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.host}/{self.key}".removesuffix("/")

    @property
    def is_web(self) -> bool:
        return self.scheme.startswith("http")


@dataclass(frozen=True)
class Stat:
    """`version` is an object's ETag, or else its time, or empty if the server gives neither."""

    st_size: int
    version: str

    @classmethod
    def of(cls, meta: Mapping[str, Any]) -> "Stat":
        time = int(meta["last_modified"].timestamp()) or ""
        return cls(meta["size"], (meta["e_tag"] or "").strip('"') or str(time))


def get(address: Url, start: int, stop: int) -> tuple[Stat, bytes]:
    """What the object is now, and its bytes from `start` to `stop`, or to its end if sooner."""
    try:
        with _asking(address):
            key = "" if address.is_web else address.key
            reply = _store_of(address).get(key, options={"range": (start, stop)})
            return Stat.of(reply.meta), bytes(reply.bytes())
    except RemoteError as error:
        if error.status == 416:  # The file is empty, or has shrunk.
            return Stat(0, "empty"), b""
        raise


def listing(folder: Url) -> dict[str, Stat | bool]:
    """A folder's entries by name: a file's `Stat` if known, or else whether it is a folder."""
    with _asking(folder):
        if folder.is_web:
            return _linked_from(folder)
        found = _store_of(folder).list_with_delimiter(folder.key or None)
    keys: dict[str, Stat | bool] = {meta["path"]: Stat.of(meta) for meta in found["objects"]}
    keys |= dict.fromkeys(found["common_prefixes"], True)
    # Consoles mark a folder with an empty object of its name.
    return {key.rpartition("/")[2]: entry for key, entry in keys.items() if key != folder.key}


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.targets += [value for name, value in attrs if (tag, name) == ("a", "href") and value]


def _linked_from(folder: Url) -> dict[str, Stat | bool]:
    """The entries on a web server's index page. obstore would list only by WebDAV."""
    import requests

    url, links = f"{folder.url}/", _Links()
    options: dict[str, Any] = {"auth": folder.login, "timeout": timeout_s(), "stream": True}
    with requests.get(url, folder.query, **options) as reply:
        if reply.status_code >= 500 or reply.status_code in (401, 408, 429):
            reply.raise_for_status()
        if not reply.ok or "html" not in reply.headers.get("Content-Type", ""):
            raise RemoteError.of_status(
                404,
                f"{folder} is not a folder that its web server lists. Name each file by its "
                "address; a slide of several files needs a listed folder or a bucket.",
            )
        links.feed(reply.content.decode(errors="replace"))
    inside = re.compile(rf"{re.escape(unquote(url))}([^/]+)(/?)")
    targets = (re.split("[?#]", urljoin(url, target))[0] for target in links.targets)
    matches = filter(None, (inside.match(unquote(target)) for target in targets))
    return {match[1]: bool(match[2]) for match in matches}


def _asking(address: Url) -> AbstractContextManager[None]:
    if not all(map(find_spec, _PACKAGES.get(address.scheme, ["obstore"]))):
        raise InstallationError(
            f"Reading {address} needs packages that are not installed. "
            "Add them with `pip install obstore boto3 google-auth`."
        )
    return asking(address, _IF_DENIED.get(address.scheme, _WEB_IF_DENIED))


def _store_of(address: Url) -> Any:
    if address.is_web:
        return _web_store(address.url, address.query, address.login, timeout_s())
    # A notebook's user may set new credentials after a refusal.
    settings = tuple(item for item in os.environ.items() if item[0].startswith(("AWS_", "GOOGLE_")))
    with _CONNECTING:
        return _bucket_store(address.scheme, address.host, timeout_s(), settings)


def _options(silence_s: float, **client: object) -> dict[str, Any]:
    # The limit is on silence, as a slow line may take long over a large range.
    timeouts = {"read_timeout": timedelta(seconds=silence_s), "timeout": timedelta(hours=1)}
    return {
        "client_options": {"allow_http": True, **timeouts, **client},
        "retry_config": {"max_retries": RETRIES, "retry_timeout": timedelta(seconds=2 * silence_s)},
    }


@lru_cache(maxsize=64)
def _web_store(url: str, query: str, login: tuple[str, str] | None, silence_s: float) -> Any:
    from obstore.store import HTTPStore
    from requests.utils import get_netrc_auth

    headers = {}
    if login := login or get_netrc_auth(url):
        headers["Authorization"] = "Basic " + base64.b64encode(":".join(login).encode()).decode()
    options = _options(silence_s, default_headers=headers, allow_http=url.startswith("http:"))
    return HTTPStore(f"{url}?{query}" if query else url, **options)


@lru_cache(maxsize=64)
def _bucket_store(scheme: str, bucket: str, silence_s: float, settings: object) -> Any:
    """A store with the credentials that the vendor's own tools would use, or else with none."""
    from obstore.store import GCSStore, S3Store

    if scheme == "s3":
        return S3Store(bucket, **_amazon_access(bucket), **_options(silence_s))
    return GCSStore(bucket, **_google_access(), **_options(silence_s))


def _is_anonymous(vendor: str) -> bool:
    return os.environ.get(f"{vendor}_SKIP_SIGNATURE", "").lower() in ("1", "true", "yes", "on")


def _amazon_access(bucket: str) -> dict[str, Any]:
    """obstore by itself reads no profile, and does not find a bucket's region."""
    import boto3
    from botocore import UNSIGNED
    from botocore.config import Config
    from botocore.exceptions import ClientError
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = boto3.Session()
    access: dict[str, Any] = {"skip_signature": True}
    if not _is_anonymous("AWS") and session.get_credentials():
        access = {"credential_provider": Boto3CredentialProvider(session, ttl=timedelta(minutes=9))}
    config = Config(
        signature_version=UNSIGNED,
        connect_timeout=5,
        read_timeout=timeout_s(),
        retries={"total_max_attempts": 2},
    )
    client = session.client("s3", endpoint_url=os.environ.get("AWS_ENDPOINT"), config=config)
    if not _AMAZON.fullmatch(client.meta.endpoint_url):
        access["endpoint"] = client.meta.endpoint_url
    try:
        reply = client.head_bucket(Bucket=bucket)
    except ClientError as refusal:  # A refusal names the region too.
        reply = refusal.response
    region = reply["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")
    return access | {"region": region or session.region_name or "us-east-1"}


def _google_access() -> dict[str, Any]:
    import google.auth
    from obstore.auth.google import GoogleCredentialProvider

    with suppress(google.auth.exceptions.DefaultCredentialsError):
        if not _is_anonymous("GOOGLE"):
            credentials, _ = google.auth.default([_GOOGLE_SCOPE])
            return {"credential_provider": GoogleCredentialProvider(credentials)}
    # obstore has variables of its own for a service account's key.
    has_key = any(name.startswith("GOOGLE_SERVICE_ACCOUNT") for name in os.environ)
    return {"skip_signature": _is_anonymous("GOOGLE") or not has_key}
