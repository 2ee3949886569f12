"""The formats of an import or a dump, and STAMP's names for encoders. This loads no library."""

from pathembed.errors import UsageError

FORMATS = ("trident", "clam", "clam-h5", "clam-pt", "stamp")
_STAMP_NAMES = {"uni2-h": "uni2", "prov-gigapath": "gigapath", "virchow": "virchow-full"}
# Under these names, STAMP keeps the class token alone.
_CLASS_TOKEN_DIMS = {"virchow": 1280, "virchow2": 1280}


def check_format(name: str | None) -> None:
    if name not in (None, *FORMATS):
        raise UsageError(f"Unknown format {name!r}. Use {', '.join(FORMATS)}.")


def name_for_stamp(encoder: str, dim: int) -> str:
    """The name by which STAMP picks a slide encoder. It reads `virchow2-...` as `virchow2`."""
    if _CLASS_TOKEN_DIMS.get(encoder) == dim:
        return encoder
    name = _STAMP_NAMES.get(encoder, encoder)
    return f"full-{name}" if name in _CLASS_TOKEN_DIMS else name


def name_from_stamp(extractor: str) -> str:
    """The name for other tools, in which Virchow's plain names mean twice as many values."""
    return f"{extractor}-cls" if extractor in _CLASS_TOKEN_DIMS else extractor
