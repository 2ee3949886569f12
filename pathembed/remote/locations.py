"""From the text that users, tables and collections hold to a path or an address, and back."""

import hashlib
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path, PurePosixPath
from typing import TypeAlias, TypeVar
from urllib.parse import quote, unquote, urlsplit

from pathembed.errors import InstallationError, SlideError, UsageError
from pathembed.remote.address import Address
from pathembed.remote.dicomweb import SERIES_PATH, WebSeries
from pathembed.remote.servers import in_parallel
from pathembed.support.file_names import KNOWN_SUFFIXES
from pathembed.support.files import as_path, exists

R = TypeVar("R")
# `Path` halves the slashes of an address that it is given.
_ADDRESS = re.compile(r"(s3|gs|https?):/{1,2}(.*)", re.IGNORECASE | re.DOTALL)
_OTHER_SCHEME = re.compile(r"[a-z][a-z0-9]+://", re.IGNORECASE)
_SIGNED = re.compile(r"(^|&)[\w-]*(sig|signature)=", re.IGNORECASE)
_MARK = re.compile(r"query-[0-9a-f]{8}")
_SECRET = re.compile(
    r"[?&](x-amz-|x-goog-|access_|api_?)?(sig|signature|token|password|secret|(?<=[i_])key)=",
    re.IGNORECASE,
)
_LINK, _LOGIN = re.compile(r"\w+://\S+"), re.compile(r"(?<=://)[^/?\s]*:(?!\d+/)[^?\s]*@")
Location: TypeAlias = Path | Address


def is_address(text: object) -> bool:
    return isinstance(text, Address) or bool(
        isinstance(text, str | Path)
        and (_ADDRESS.match(str(text)) or _OTHER_SCHEME.match(str(text)))
    )


def locate(given: Location | str) -> Location:
    """What a caller, a table or a collection names: an address, or else a path."""
    if isinstance(given, Address):
        return given
    if not is_address(given):
        return as_path(given)
    if not (match := _ADDRESS.fullmatch(str(given))):
        raise UsageError(
            f"Addresses that start with {str(given).partition(':')[0]}:// cannot be read. "
            "Use s3://, gs://, http://, https:// or a path."
        )
    scheme, rest = match[1].lower(), match[2]
    address = _on_the_web(scheme, rest) if scheme.startswith("http") else _in_a_bucket(scheme, rest)
    if address.is_web and SERIES_PATH.fullmatch(address.key):
        return WebSeries(*astuple(address))
    return address.as_folder() if rest.partition("?")[0].endswith("/") else address


def _in_a_bucket(scheme: str, rest: str) -> Address:
    bucket, _, key = rest.partition("/")
    if not re.fullmatch(r"[\w.-]+", bucket) or _SIGNED.search(key.partition("?")[2]):
        raise UsageError(
            f"An address in a bucket is {scheme}://BUCKET/KEY. Credentials do not belong in it, "
            "but in the environment."
        )
    return Address(scheme, bucket, key.strip("/"))


def _on_the_web(scheme: str, rest: str) -> Address:
    try:
        url = urlsplit(f"{scheme}://{rest}")
        is_valid = url.port != 0 and bool(url.hostname)
    except ValueError:
        is_valid = False
    if not is_valid:
        raise UsageError(
            f"A web address is {scheme}://HOST/PATH, and one has no valid host or port. "
            "Characters such as / and # in a password must be percent-encoded."
        )
    mark = url.fragment if _MARK.fullmatch(url.fragment) else ""
    names_a_slide = PurePosixPath(url.path).suffix.lower() in KNOWN_SUFFIXES
    if url.query and not (names_a_slide and _SIGNED.search(url.query)):
        mark = f"query-{hashlib.sha256(url.query.encode()).hexdigest()[:8]}"
    login = (unquote(url.username), unquote(url.password or "")) if url.username else None
    key = quote(url.path.strip("/"), safe="/%:@!$&'()*+,;=")
    return Address(scheme, url.netloc.rpartition("@")[2], key, mark, url.query, login)


def without_secrets(column: str, cell: str) -> str:
    """A table's cell as it may be shown or stored. Other links than paths keep a plain query."""

    def cleaned(link: re.Match[str]) -> str:
        bare = _LOGIN.sub("", link[0])
        return bare.partition("?")[0] if column == "path" or _SECRET.search(bare) else bare

    if ":/" not in cell:
        return cell
    with suppress(UsageError):
        if column == "path" and isinstance(address := locate(cell), Address):
            return str(address)
    return _LINK.sub(cleaned, cell)


def can_be_reached(path: Location) -> bool:
    if isinstance(path, Path):
        return exists(path)
    with suppress(SlideError, InstallationError):
        return path.exists()
    return False


def for_each(function: Callable[[Location], R], paths: Sequence[Location]) -> list[R]:
    """Map a function that reads files: those on a disk in order, and the others side by side."""
    addresses = [path for path in paths if isinstance(path, Address)]
    folders: dict[tuple[Address, str], Address] = {}
    for address in addresses:
        address.share_parent(folders)
    remote = iter(in_parallel(function, addresses))
    return [next(remote) if isinstance(path, Address) else function(path) for path in paths]
