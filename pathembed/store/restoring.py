"""Restoring a lost or damaged catalogue, from its copy or else from the feature files."""

import logging
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from pathembed.errors import CollectionError, DamagedCatalogueError, DamagedFileError
from pathembed.store.catalogue import (
    CATALOGUE_NAME,
    COPY_NAME,
    SET_ASIDE_NAME,
    create_catalogue,
    is_whole,
    transaction,
)
from pathembed.store.features import FeatureReader, read_with_retry
from pathembed.store.layout import Layout
from pathembed.store.recipe import Recipe
from pathembed.support.files import exists, files_in, replacing

log = logging.getLogger(__name__)


def set_aside_if_damaged(folder: Path) -> None:
    path = folder / CATALOGUE_NAME
    try:
        if exists(path):
            with transaction(path) as catalogue:
                catalogue.verify()
    except DamagedCatalogueError:
        path.replace(folder / SET_ASIDE_NAME)
        log.warning("The catalogue is damaged, and is set aside as %s.", SET_ASIDE_NAME)


def provide_catalogue(layout: Layout, recipe: Recipe | None, *, accept_loss: bool) -> None:
    """Give a folder that lacks one a catalogue: from its copy, from its feature files, or empty.

    A catalogue made from the files has no metadata, so that needs `accept_loss` if there was one
    before.
    """
    path, copy = layout.folder / CATALOGUE_NAME, layout.folder / COPY_NAME
    # Otherwise SQLite would apply the lost catalogue's journal to the new one.
    Path(f"{path}-journal").unlink(missing_ok=True)
    if exists(copy) and is_whole(content := copy.read_bytes()):
        with replacing(path) as partial:
            partial.write_bytes(content)
            with transaction(partial, write=True) as catalogue:
                catalogue.unmark_indexed()  # The index may be newer.
        log.warning(
            "The catalogue is restored from its copy of %s. Give any later metadata again.",
            f"{datetime.fromtimestamp(copy.stat().st_mtime):%Y-%m-%d %H:%M}",
        )
        return
    stored = recipe_of_files(layout.folder)
    if stored and recipe:
        stored.require_same(recipe)
    if not (recipe := stored or recipe):
        raise CollectionError(
            f"{layout.folder} has no intact catalogue, and nothing to restore one from."
        )
    if stored and not files_in(layout.handover_folder, ".json"):
        had_one = any(map(exists, (copy, layout.index_folder, layout.pictures_folder)))
        if had_one and not accept_loss:
            raise CollectionError(
                f"{layout.folder} has lost its {CATALOGUE_NAME}, which held the metadata, and has "
                "no intact copy of it. Put it back from a backup, or run `pathembed reindex` to go "
                "on without the metadata."
            )
        log.warning("The catalogue is missing. It is rebuilt without the metadata it held.")
    create_catalogue(path, recipe)


def recipe_of_files(folder: Path) -> Recipe | None:
    """The recipe in the first readable feature file, for a folder that has no catalogue."""
    for path in files_in(Layout(folder).features_folder, ".h5"):
        with suppress(DamagedFileError):
            return read_with_retry(path, FeatureReader.header).provenance.recipe
    return None
