"""Where a model's weights come from, and the user's overrides of its preprocessing and pooling.

An entry and a collection store both as one text, such as `resnet50 --input-size 256`. The flags in
that text are part of the stored format, and are the same for Python callers.
"""

import hashlib
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from pathembed.errors import Message, ModelError, Option, UsageError
from pathembed.export.catalogue import AVERAGE, CLASS_AND_MEAN, CLASS_TOKEN, BuiltIn, built_in_named
from pathembed.export.repository.entry import require_free, unused_name
from pathembed.slides.failures import PATCH_SIDE_PX
from pathembed.support.files import as_path

CHECKPOINT_NAME = "checkpoint.pt"
Channels = str | float | Sequence[float]
"""One number for red, green and blue each, or one for all. In a text, commas separate them."""
POOLINGS = {"class-token": CLASS_TOKEN, "average": AVERAGE, "class-and-mean": CLASS_AND_MEAN}
# Descriptions, timm and other tools spell them in these ways.
_OTHER_SPELLINGS = {
    CLASS_TOKEN: (CLASS_TOKEN, "cls", "class", "token", "cls token"),
    AVERAGE: ("mean", "avg", "patch mean"),
    CLASS_AND_MEAN: (CLASS_AND_MEAN, "cls mean", "class mean"),
}
_FIRST_FLAG = re.compile(r" (?=--(?:mean|std|input-size|pooling|output) )")
# The deviation of values from 0 to 255 is about 60, so this catches the wrong scale.
_LARGEST_STD = 10


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """Facts that replace a model's own. None keeps the model's.

    `output` names one of several outputs of a graph or a module.
    """

    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    input_px: int | None = None
    pooling: str | None = None
    output: str | None = None

    @classmethod
    def parse(
        cls,
        mean: Channels | None = None,
        std: Channels | None = None,
        input_size: int | None = None,
        pooling: str | None = None,
        output: str | None = None,
    ) -> Self:
        """Check the options of `export_encoder`, and bring each into one form."""
        means, stds = _parse_channels("mean", mean), _parse_channels("std", std)
        scale = "is that of RGB values scaled to 0-1. Divide one for 0-255 by 255"
        if means and not all(-1 <= value <= 1 for value in means):
            raise UsageError(Message("{mean} {}; {} does not fit.", scale, _text(means)))
        if stds and not all(0 < value <= _LARGEST_STD for value in stds):
            raise UsageError(
                Message("{std} is above 0, and {}; {} does not fit.", scale, _text(stds))
            )
        if input_size is not None and input_size not in range(1, PATCH_SIDE_PX + 1):
            raise UsageError(
                Message("{input_size} must be 1 to {} px, not {!r}.", PATCH_SIDE_PX, input_size)
            )
        return cls(
            mean=means,
            std=stds,
            input_px=input_size and int(input_size),
            pooling=None if pooling is None else _parse_pooling(pooling),
            output=None if output is None else str(output),
        )

    @classmethod
    def split_from(cls, text: str) -> tuple[str, Self]:
        """The encoder and the overrides in a text that `append_to` wrote."""
        encoder, *flags = _FIRST_FLAG.split(text, maxsplit=1)
        try:
            words = shlex.split("".join(flags))
            given = dict(zip(words[::2], words[1::2], strict=True))
            size = int(given["--input-size"]) if "--input-size" in given else None
        except ValueError as error:
            raise UsageError(f"The options in {text!r} cannot be read: {error}") from error
        mean, std, pooling, output = map(given.get, ("--mean", "--std", "--pooling", "--output"))
        return encoder, cls.parse(mean, std, size, pooling, output)

    def append_to(self, encoder: str) -> str:
        """The text that an entry stores as its source: `encoder`, then these as flags."""
        given = {
            "--mean": self.mean and _text(self.mean),
            "--std": self.std and _text(self.std),
            "--input-size": self.input_px,
            "--pooling": self._pooling_option(),
            "--output": self.output,
        }
        flags = (f"{key} {shlex.quote(str(given[key]))}" for key in given if given[key] is not None)
        return " ".join([encoder, *flags])

    def vary_name(self, name: str) -> str:
        """`name` with an ending that differs for each set of overrides."""
        colours = hashlib.sha256(ascii((self.mean, self.std)).encode()).hexdigest()[:6]
        endings = (
            self.input_px and f"{self.input_px}px",
            self._pooling_option(),
            (self.mean or self.std) and f"rgb{colours}",
        )
        return "-".join([name, *map(str, filter(None, endings))])

    def _pooling_option(self) -> str | None:
        return next((option for option in POOLINGS if POOLINGS[option] == self.pooling), None)

    def __bool__(self) -> bool:
        return self != Overrides()


def _parse_channels(option: str, given: Channels | None) -> tuple[float, ...] | None:
    if given is None:
        return None
    parts = given.split(",") if isinstance(given, str) else given
    try:
        numbers = (float(parts),) if isinstance(parts, int | float) else tuple(map(float, parts))
    except (TypeError, ValueError):
        numbers = ()
    if len(numbers) not in (1, 3):
        expected = (
            "three numbers for red, green and blue, such as 0.485,0.456,0.406, or one for all"
        )
        raise UsageError(Message("{} takes {}; not {!r}.", Option(option), expected, given))
    return numbers * (3 // len(numbers))


def _text(numbers: Sequence[float]) -> str:
    return ",".join(map(repr, numbers))


def _parse_pooling(word: str) -> str:
    plain = re.sub(r"[-_+ ]+", " ", word.lower())
    for option, pooling in POOLINGS.items():
        if plain in (option.replace("-", " "), *_OTHER_SPELLINGS[pooling]):
            return pooling
    raise UsageError(Message("{pooling} is one of {}; not {!r}.", ", ".join(POOLINGS), word))


@dataclass(frozen=True, kw_only=True)
class WeightsSource:
    """Where an encoder's weights are: on the hub, in a folder or in a file."""

    text: str
    """What `resolve_recorded` needs to find it again, from any working folder."""
    default_name: str
    revision: str | None
    hub_id: str | None = None
    folder: Path | None = None
    checkpoint: Path | None = None
    built_in: BuiltIn | None = None
    overrides: Overrides = Overrides()

    @property
    def onnx_file(self) -> Path | None:
        return self.checkpoint if self.checkpoint and is_onnx(self.checkpoint) else None

    def with_overrides(self, overrides: Overrides) -> Self:
        """A copy with another text and name, so that it is never taken for the plain model."""
        # The overrides of an ONNX file only supply missing facts, so its name stays.
        name = self.default_name if self.onnx_file else overrides.vary_name(self.default_name)
        return replace(
            self, text=overrides.append_to(self.text), default_name=name, overrides=overrides
        )


@dataclass(frozen=True)
class ExportJob:
    """What to export, and where. It is sent to the child process that does the work."""

    source: WeightsSource
    repository: Path
    name: str | None = None
    if_taken: Literal["refuse", "replace", "rename"] = "refuse"
    """What to do if another model has the name."""
    fingerprint: str | None = None
    """If given, any other model is refused."""

    @property
    def overwrite(self) -> bool:
        return self.if_taken == "replace"

    def entry_name(self, fingerprint: str) -> str:
        """The name for the model that was loaded, once it has proved to be the wanted one."""
        source, name = self.source, self.name or self.source.default_name
        if self.fingerprint not in (None, fingerprint):
            raise ModelError(
                f"{source.text} is now another model, with fingerprint {fingerprint[:12]}."
            )
        if self.if_taken == "refuse":
            require_free(self.repository / name, fingerprint)
        if self.if_taken != "rename":
            return name
        if source.built_in and source.revision != source.built_in.revision:
            name += f"-{fingerprint[:8]}"  # The plain name always means the pinned revision.
        return unused_name(self.repository, name, fingerprint)


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def encoder_text(encoder: Path | str) -> str:
    """A name as it is, and a path in full, so that it is not taken for a name."""
    is_name = isinstance(encoder, str) and not encoder.startswith("~")
    return str(encoder if is_name else as_path(encoder).absolute())


def resolve(encoder: str, revision: str | None = None) -> WeightsSource:
    """Read `encoder` as a built-in's name, else as a folder or file, else as a hub id."""
    if built_in := built_in_named(encoder):
        return WeightsSource(
            text=encoder,
            default_name=encoder,
            revision=revision or built_in.revision,
            hub_id=built_in.hub_id,
            built_in=built_in,
        )
    if encoder and Path(encoder).exists():
        return local_source(Path(encoder))
    if is_onnx(Path(encoder)):
        raise ModelError(f"There is no file {encoder}.")
    hub_id = re.sub(r"^hf[-_]hub:", "", encoder)
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", hub_id, re.ASCII):
        return WeightsSource(
            text=hub_id, default_name=_as_name(hub_id), revision=revision, hub_id=hub_id
        )
    raise ModelError(
        f"Unknown encoder {encoder!r}. Give a name that `pathembed encoders` lists, a hub id such "
        "as timm/resnet34.a1_in1k, or a model's folder, checkpoint or ONNX file."
    )


def resolve_recorded(source: str, revision: str | None = None) -> WeightsSource:
    """Like `resolve`, for the stored source of an entry or a collection, with any overrides."""
    if Path(source).exists():
        return resolve(source, revision)
    encoder, overrides = Overrides.split_from(source)
    return resolve(encoder, revision).with_overrides(overrides)


def local_source(path: Path, built_in: BuiltIn | None = None) -> WeightsSource:
    """The source for a model's folder, a checkpoint or a training run.

    `built_in` is the encoder whose weights the user says these are.
    """
    # A link to a file is not followed: in the hub's cache, its target has no suffix or neighbours.
    path = path.parent.resolve() / path.name if path.is_file() else path.resolve()
    if (path / CHECKPOINT_NAME).is_file():
        path /= CHECKPOINT_NAME
    name = local_name(path.parent.name if path.name == CHECKPOINT_NAME else path.stem)
    if path.is_dir():
        name = local_name(path.name)
    # The name of a built-in with a pinned revision is kept for those weights.
    if built_in and built_in.revision is None:
        name = built_in.name
    return WeightsSource(
        text=str(path),
        default_name=name,
        revision=_stamp(path),
        folder=path if path.is_dir() else None,
        checkpoint=None if path.is_dir() else path,
        built_in=built_in,
    )


def local_name(text: str) -> str:
    """A valid name for an entry that cannot be mistaken for a built-in encoder."""
    name = _as_name(text)
    return f"{name}-local" if built_in_named(name) else name


def _as_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text).strip("._-")[:150] or "model"


def _stamp(path: Path) -> str:
    """A digest that changes when the file, or one of the folder's files, does."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    if path.is_file() and is_onnx(path):
        # Exporters keep large weights in a file whose name starts with the graph's.
        files = sorted(file for file in path.parent.iterdir() if file.name.startswith(path.name))
    stats = {file.name: file.stat() for file in files if file.is_file()}
    listing = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
    return hashlib.sha256(ascii(listing).encode()).hexdigest()[:40]
