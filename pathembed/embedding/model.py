"""The model of a run: the one that was asked for, or else the collection's own."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pathembed.embedding.options import Runtime
from pathembed.embedding.readers import Readers
from pathembed.errors import Message, RecipeError
from pathembed.export.catalogue import DEFAULT_ENCODER
from pathembed.export.encoder import ensure_exported
from pathembed.export.field_of_view import default_tiling
from pathembed.export.repository.description import ModelDescription
from pathembed.export.repository.entry import Entry, copy_entry, list_entries
from pathembed.export.sources import encoder_text
from pathembed.serving.encoder import Encoder
from pathembed.serving.local import open_local
from pathembed.slides.tiling import Tiling
from pathembed.store.layout import Layout
from pathembed.store.recipe import Recipe
from pathembed.support.arrays import Pixels

_FREE_TO_SHARE = ("apache-2.0", "mit", "bsd-2-clause", "bsd-3-clause", "cc0-1.0", "cc-by-4.0")


@dataclass(frozen=True)
class Model:
    """A model and how to run it. `entry` is None for a model behind Triton."""

    description: ModelDescription
    entry: Entry | None
    runtime: Runtime

    @property
    def awaits_int8(self) -> bool:
        return self.runtime.precision == "int8" and self.description.precision != "int8"

    def start_readers(self, count: int | None = None) -> Readers:
        count = count or self.runtime.reader_count()
        return Readers(count, self.description.input_px, self.runtime.read_timeout_s)

    def open(self, check_tiles: Callable[[], Pixels | None], job_tiles: int) -> Encoder:
        """`check_tiles` is called only for a local model."""
        model, runtime = self.description, self.runtime
        if self.entry is None:
            return _connect(str(runtime.triton), model.name, model.fingerprint)
        precision = "auto" if runtime.precision == "int8" else runtime.precision
        return open_local(
            self.entry,
            device=runtime.device,
            precision=precision,
            check_tiles=check_tiles(),
            bulk=True,
            job_tiles=job_tiles,
        )

    def recipe(self, tiling: Tiling | None) -> Recipe:
        return _recipe_of(self.description, tiling)

    def choose_tiling(self, inherited: Recipe | None, given: Mapping[str, Any]) -> Tiling:
        """The inherited tiling, or else the model's own, with the `given` fields replaced."""
        if inherited and inherited.tiling:
            return replace(inherited.tiling, **given)
        return default_tiling(self.description, given)

    def copy_into(self, layout: Layout) -> None:
        """Copy the model into the collection, so that another machine can search it without torch.

        Restricted weights that the hub still has are left out, as collections get passed on.
        """
        model, fingerprint = self.description, self.description.fingerprint
        restricted = model.refetchable and model.licence not in _FREE_TO_SHARE
        if restricted or _find_entry(layout.models_folder, fingerprint):
            return
        if entry := self.entry or _find_entry(self.runtime.repository, fingerprint):
            copy_entry(entry, layout.models_folder)


def choose_model(
    encoder: Path | str | None, runtime: Runtime, stored: Recipe | None, layout: Layout
) -> Model:
    """Find or export the model. For a new int8 collection, it is the one to quantise."""
    encoder, repository = encoder_text(encoder) if encoder else None, runtime.repository
    if runtime.triton:
        from pathembed.serving.triton_client import only_served_model

        name = encoder or (stored.encoder if stored else only_served_model(runtime.triton))
        name = name or DEFAULT_ENCODER
        fingerprint = stored.fingerprint if stored else None
        with closing(_connect(runtime.triton, name, fingerprint)) as served:
            return Model(served.description, None, runtime)
    if stored is None:
        entry = ensure_exported(encoder or DEFAULT_ENCODER, repository)
        return Model(entry.description, entry, runtime)
    entry = _find_entry(layout.models_folder, stored.fingerprint) or ensure_exported(
        stored.source or stored.encoder,
        repository,
        revision=stored.revision,
        fingerprint=stored.fingerprint,
    )
    model = Model(entry.description, entry, runtime)
    # A hub name means the revision that the collection began with, whatever the hub has now.
    if encoder is not None and not (entry.description.refetchable and encoder == stored.source):
        asked = ensure_exported(encoder, repository).description
        if runtime.precision != "int8" or asked.fingerprint != entry.description.quantized_from:
            stored.require_same_model(_recipe_of(asked, None))
    if model.awaits_int8:
        raise RecipeError(
            Message(
                "{} holds full-precision vectors of {}, and int8 is another model. "
                "Leave out {precision:int8}, or use another collection.",
                layout.folder,
                stored.encoder,
            )
        )
    return model


def _find_entry(repository: Path, fingerprint: str) -> Entry | None:
    entries = list_entries(repository)
    return next((entry for entry in entries if entry.description.fingerprint == fingerprint), None)


def _connect(url: str, name: str, fingerprint: str | None) -> Encoder:
    from pathembed.serving.triton_client import open_triton  # gRPC takes a while to import.

    return open_triton(url, name, fingerprint=fingerprint)


def _recipe_of(model: ModelDescription, tiling: Tiling | None) -> Recipe:
    return Recipe(model.name, model.fingerprint, model.dim, model.source, model.revision, tiling)
