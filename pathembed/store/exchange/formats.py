"""The formats of an import or a dump, and STAMP's names for encoders. This loads no library."""

from pathembed.errors import UsageError

FORMATS = ("trident", "clam", "clam-h5", "clam-pt", "stamp")
# From TRIDENT's `encoder_factory` and STAMP's `ExtractorName`.
_FROM_TRIDENT = {
    "conch_v1": "conch",
    "conch_v15": "conch1_5",
    "gigapath": "gigapath",
    "hoptimus0": "h-optimus-0",
    "hoptimus1": "h-optimus-1",
    "uni_v1": "uni",
    "uni_v2": "uni2",
    "virchow": "virchow-full",
}
_STAMP_NAMES = _FROM_TRIDENT | {"uni2-h": "uni2", "prov-gigapath": "gigapath"}
# Under these names, STAMP keeps the class token alone.
_CLASS_TOKEN_DIMS = {"virchow": 1280, "virchow2": 1280}


def check_format(name: str | None) -> None:
    if name not in (None, *FORMATS):
        raise UsageError(f"Unknown format {name!r}. Use {', '.join(FORMATS)}.")


def name_for_stamp(encoder: str, dim: int) -> str:
    """The name by which STAMP picks a slide encoder. It reads `virchow2-...` as `virchow2`."""
    if _CLASS_TOKEN_DIMS.get(bare := encoder.removesuffix("-cls")) == dim:
        return bare
    name = _STAMP_NAMES.get(encoder, encoder)
    return f"full-{name}" if name in _CLASS_TOKEN_DIMS else name


def name_from_stamp(extractor: str) -> str:
    """The name for TRIDENT, in which Virchow's plain names mean twice as many values."""
    if extractor in _CLASS_TOKEN_DIMS:
        return f"{extractor}-cls"
    return next((name for name, theirs in _FROM_TRIDENT.items() if theirs == extractor), extractor)
