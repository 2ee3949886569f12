"""Entries of a model repository: finding, reading and publishing them."""

import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from pathembed.errors import Message, ModelError, UsageError, would_replace
from pathembed.export.repository.description import ModelDescription
from pathembed.export.repository.parity import encode_check_tiles
from pathembed.export.repository.triton_config import triton_config
from pathembed.support import files
from pathembed.support.text import brief

log = logging.getLogger(__name__)

DESCRIPTION_FILE = "description.json"
CONFIG_FILE = "config.pbtxt"
CHECKSUMS_FILE = "checksums.json"
ONNX_FILE = Path("1", "model.onnx")
_WAITING = ".new"
_BLOCK_BYTES = 1 << 20
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,199}")


@dataclass(frozen=True)
class Entry:
    """One model's folder, laid out as Triton expects."""

    path: Path
    description: ModelDescription

    @property
    def onnx_path(self) -> Path:
        return self.path / ONNX_FILE

    def verify(self) -> None:
        """Refuse weights that are not the bytes that were exported."""
        record = self.path / CHECKSUMS_FILE
        if not files.exists(record) and not files.exists(record := self._cached_checksums_file()):
            with suppress(OSError):
                record_checksums(self.path, record)
            return
        try:
            intact = json.loads(record.read_bytes()) == _checksums(self.path)
        except ValueError:
            intact = False
        if not intact:
            raise ModelError(
                f"The model in {self.path} is damaged: its files do not match the checksums in "
                f"{record}. Delete the folder, and copy or export the model again."
            )

    def _cached_checksums_file(self) -> Path:
        """Where to keep the checksums of an entry that has none, as its folder may be read-only."""
        written_ns = (self.path / DESCRIPTION_FILE).stat().st_mtime_ns
        identity = f"{self.path.resolve()}:{written_ns}:{self.description.fingerprint}"
        name = hashlib.sha256(os.fsencode(identity)).hexdigest()[:32]
        return files.cache_folder() / "checksums" / f"{name}.json"

    def __repr__(self) -> str:
        return brief(self, "path", name=self.description.name, dim=self.description.dim)


def record_checksums(folder: Path, record: Path | None = None) -> None:
    files.write_file(record or folder / CHECKSUMS_FILE, json.dumps(_checksums(folder)) + "\n")


def _checksums(folder: Path) -> dict[str, int]:
    """CRC-32 of the graph, and of the weights that lie beside a large one."""
    from imagecodecs import deflate_crc32

    found = {}
    for path in files.files_in(folder / ONNX_FILE.parent):
        if path.name.startswith(ONNX_FILE.name) and path.suffix in (".onnx", ".data"):
            with path.open("rb") as file:
                found[path.name] = 0
                while block := file.read(_BLOCK_BYTES):
                    found[path.name] = deflate_crc32(block, found[path.name])
    return found


def lowered_file(precision: str) -> str:
    """The name, beside `model.onnx`, of the graph in a lower precision."""
    return f"model-{precision}.onnx"


def default_repository() -> Path:
    """`PATHEMBED_REPOSITORY`, or `models` in the cache folder."""
    return Path(os.environ.get("PATHEMBED_REPOSITORY") or files.cache_folder() / "models")


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise UsageError(
            f"{name!r} cannot name a model. Use up to 200 letters, digits, dots, dashes and "
            "underscores, starting with a letter or digit."
        )


def is_entry(path: Path) -> bool:
    """Whether the folder has a description and weights."""
    with suppress(OSError):
        _take_place(path)
    return (path / DESCRIPTION_FILE).is_file() and (path / ONNX_FILE).is_file()


def _take_place(path: Path) -> None:
    """Finish a `publish` that has moved the old entry away, whether it was killed or still runs."""
    if not files.exists(path):
        with suppress(FileNotFoundError):
            _waiting_for(path).rename(path)


def _waiting_for(path: Path) -> Path:
    return path.parent / f".{path.name}{_WAITING}"


def _awaited(repository: Path) -> list[Path]:
    """The entries for which a finished successor waits."""
    return [repository / path.stem[1:] for path in repository.glob(f".*{_WAITING}")]


def open_entry(path: Path) -> Entry:
    if not is_entry(path):
        raise ModelError(
            f"{path} is not an exported model: it needs {DESCRIPTION_FILE} and {ONNX_FILE}. "
            "Make one with `pathembed export`."
        )
    stored = (path / DESCRIPTION_FILE).read_bytes()
    return Entry(path, ModelDescription.from_json(stored, origin=str(path)))


def list_entries(repository: Path) -> list[Entry]:
    """The entries that have weights, by name. An unreadable one is left out with a warning."""
    entries = []
    for path in filter(is_entry, sorted({*repository.glob("[!.]*"), *_awaited(repository)})):
        try:
            entries.append(open_entry(path))
        except ModelError as error:
            log.warning("%s", error)
    return entries


def unused_name(repository: Path, name: str, fingerprint: str) -> str:
    """`name`, or a variant of it if another model has that name."""
    holders = {entry.path.name: entry.description.fingerprint for entry in list_entries(repository)}
    taken = is_entry(repository / name) and holders.get(name) != fingerprint
    return f"{name}-{fingerprint[:8]}" if taken else name


def require_free(path: Path, fingerprint: str | None) -> None:
    """Refuse to put a model in the place of another one."""
    if is_entry(path):
        with suppress(ModelError):
            if open_entry(path).description.fingerprint == fingerprint:
                return
        raise would_replace(path, "another model", Message("{name}"))


@contextmanager
def staging(repository: Path) -> Iterator[Path]:
    """Lock the repository, and yield the path at which to write an ONNX file for `publish`."""
    repository.mkdir(parents=True, exist_ok=True)
    with FileLock(repository / ".publish.lock"):
        for path in _awaited(repository):
            _take_place(path)
            shutil.rmtree(_waiting_for(path), ignore_errors=True)
        for abandoned in repository.glob(f".*{files.PARTIAL_SUFFIX}"):
            shutil.rmtree(abandoned, ignore_errors=True)
        with files.partial_for(repository / "staged") as folder:
            onnx_path = folder / "new" / ONNX_FILE
            onnx_path.parent.mkdir(parents=True)
            yield onnx_path


def publish(staged_onnx: Path, description: ModelDescription, *, overwrite: bool = False) -> Entry:
    """Make a staged graph an entry, whole or not at all. Only `overwrite` replaces another."""
    check_name(description.name)
    staged = staged_onnx.parents[1]
    repository = staged.parents[1]
    target = repository / description.name
    if (is_taken := files.exists(target)) and not (target / DESCRIPTION_FILE).is_file():
        raise ModelError(
            Message("{} exists and pathembed did not write it. Choose another {name}.", target)
        )
    if not overwrite:
        require_free(target, description.fingerprint)
        # The same entry stays as it is, with what has been done to its config since.
        with suppress(ModelError):
            if is_entry(target) and (same := open_entry(target)).description == description:
                same.verify()
                if files.exists(target / CONFIG_FILE):
                    return same
    (staged / DESCRIPTION_FILE).write_text(description.to_json(indent=2) + "\n")
    record_checksums(staged)
    is_int8 = description.precision == "int8"
    check = encode_check_tiles(staged_onnx, description.input_px) if is_int8 else None
    (staged / CONFIG_FILE).write_text(triton_config(description, check=check))
    for path in (*staged.rglob("*"), staged):
        files.sync(path)
    # No folder can be renamed over another. So the new one first gets a name that readers know.
    staged.rename(_waiting_for(target))
    files.sync(repository)
    if is_taken:
        target.rename(staged.with_name("old"))
    _take_place(target)
    files.sync(repository)
    return Entry(target, description)


def copy_entry(
    entry: Entry, repository: Path, name: str | None = None, *, overwrite: bool = False
) -> Entry:
    """Copy an entry, unless the repository has that model already. No other model is replaced.

    With `name`, it is copied in any case, and `overwrite` lets it replace another of that name.
    """
    fingerprint = entry.description.fingerprint
    with staging(repository) as onnx_path:
        for present in list_entries(repository):
            if name is None and present.description.fingerprint == fingerprint:
                return present
        entry.verify()
        for path in files.files_in(entry.onnx_path.parent):
            if path.is_file() and not path.match(lowered_file("*") + "*"):
                shutil.copyfile(path, onnx_path.with_name(path.name))
        name = name or unused_name(repository, entry.description.name, fingerprint)
        return publish(onnx_path, replace(entry.description, name=name), overwrite=overwrite)
