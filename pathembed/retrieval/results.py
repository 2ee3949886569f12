"""What a search and a consult return, and their galleries, tables and annotations for QuPath."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import shapely

from pathembed.errors import Message
from pathembed.retrieval.differentials import read_differentials
from pathembed.retrieval.hits import By, Hit, QueryView, Suggestion, hit_pictures, query_picture
from pathembed.slides.geojson import annotation, write_annotations
from pathembed.store.recipe import coords_in_um
from pathembed.store.records import StoredSlide
from pathembed.support.files import as_path
from pathembed.support.reports import render, write_page
from pathembed.support.text import brief, warn_about
from pathembed.tables.cohort import Classes, label_column
from pathembed.tables.frames import (
    Rows,
    Tabular,
    frame_with_metadata,
    numeric_columns,
    rows_of_records,
)
from pathembed.tables.writing import write_csv

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

_MOST_IN_A_NOTEBOOK = 24
_HIT_COLUMNS = (
    "rank",
    "score",
    "slide_id",
    "case_id",
    "x",
    "y",
    "size_px",
    "size_um",
    "magnification",
)


@dataclass(frozen=True)
class Results:
    """The hits of a search, best first. Iterate over it, or index it.

    `caveat` says why a better hit may be missing, where that is more than a remote chance.
    """

    hits: Sequence[Hit]
    queries: Sequence[QueryView]
    by: By
    caveat: str | None = None
    searched: Sequence[StoredSlide] = field(default=(), compare=False)
    """All of the collection's slides, which decide whether a column is numeric."""
    learned: str | None = None
    """The column whose diagnoses the ranking was fitted to."""
    corrected: bool = False
    """Whether what hospitals add to the vectors was taken out for the ranking."""
    filters: Sequence[str] = ()
    """The conditions that the hits had to meet."""

    @property
    def familiar(self) -> bool:
        """False if every image of the query shows no tissue, or is unlike the collection."""
        return not all(view.doubt for view in self.queries)

    @property
    def ranking(self) -> str | None:
        """A sentence on how the hits were ranked, if that was not by likeness alone."""
        if self.learned:
            return f"The hits are ranked by likeness, and by what was learnt from {self.learned}."
        if self.corrected:
            return "The hits are ranked by likeness, without what hospitals add to it."
        return None

    def __len__(self) -> int:
        return len(self.hits)

    def __iter__(self) -> Iterator[Hit]:
        return iter(self.hits)

    @overload
    def __getitem__(self, at: int) -> Hit: ...

    @overload
    def __getitem__(self, at: slice) -> "Results": ...

    def __getitem__(self, at: int | slice) -> "Hit | Results":
        return replace(self, hits=self.hits[at]) if isinstance(at, slice) else self.hits[at]

    def __repr__(self) -> str:
        best = {"best": self[0].slide_id, "score": self[0].score} if self.hits else {}
        caveat = {"caveat": self.caveat} if self.caveat else {}
        return brief(self, "by", hits=len(self), **best, **caveat)

    def _repr_html_(self) -> str:
        return _fragment(self)

    def to_frame(self) -> "pd.DataFrame":
        """A row for each hit, with its slide's metadata."""
        own = {name: [getattr(hit, name) for hit in self] for name in _HIT_COLUMNS}
        own |= {name: [text] * len(self) for name, text in self.refusal().items()}
        metadata = [hit.metadata for hit in self]
        numeric = numeric_columns([*metadata, *(slide.metadata for slide in self.searched)])
        return frame_with_metadata(own, metadata, numeric)

    def to_json(self) -> list[dict[str, Any]]:
        """The hits, each with the `caveat` if there is one."""
        return [
            hit.to_json() | ({"caveat": self.caveat} if self.caveat else {}) for hit in self.hits
        ]

    def refusal(self) -> dict[str, str]:
        """A column for tables of hits, which says why they mean little. Empty if they do not."""
        doubts = " ".join(str(view.doubt) for view in self.queries)
        return {} if self.familiar else {"refused": f"{doubts} Its hits mean little."}

    def diagnosis_column(self, label: str | None = None) -> str | None:
        """`label`, or else the first of `diagnosis`, `label` and `category` that a hit has."""
        return label_column({name for hit in self.hits for name in hit.metadata}, label)

    def diagnoses(self, label: str | None = None) -> dict[str, int]:
        """How many hits have each diagnosis, the commonest first. Those with none are under ''."""
        column = self.diagnosis_column(label)
        if column is None:
            return {}
        classes = Classes(cells := [hit.metadata.get(column, "") for hit in self.hits])
        names = [*classes.names, ""]
        return dict(Counter(names[number] for number in classes.numbers(cells)).most_common())


@dataclass(frozen=True, kw_only=True)
class Consultation(Tabular):
    """The `hits` of a query, and the diagnoses that are suggested for it, the likeliest first.

    The `suggestions` hold the true one about nine times in ten, if it is among the `diagnoses` of
    the column `label` that can be suggested. There are none if the query is not `familiar`, or if
    the collection cannot back any. `notes` say why not, and what else limits the answer.
    """

    familiar: bool
    suggestions: Sequence[Suggestion]
    hits: Results
    label: str | None
    notes: Sequence[str]
    diagnoses: int
    collection: str
    encoder: str
    warnings: Sequence[str] = ()
    """What was logged about the query and its filters."""

    @property
    def premise(self) -> str | None:
        """What the probabilities rest on, in words."""
        if not self.suggestions:
            return None
        return (
            f"If the true diagnosis is among the {self.diagnoses} that can be suggested, it is "
            "listed about nine times in ten. The probabilities take them to be equally common."
            + (" The filters narrow only the hits." if self.hits.filters else "")
        )

    def table(self) -> Rows:
        """A row for each suggestion. `hits.to_frame()` has the hits."""
        return rows_of_records(self.suggestions, Suggestion)

    def to_json(self) -> dict[str, Any]:
        return {
            "familiar": self.familiar,
            "label": self.label,
            "suggestions": list(map(asdict, self.suggestions)),
            "premise": self.premise,
            "notes": list(self.notes),
            "warnings": list(self.warnings),
            "learned": self.hits.learned is not None,
            "ranking": self.hits.ranking,
            "hits": self.hits.to_json(),
        }

    def __repr__(self) -> str:
        best = asdict(self.suggestions[0]) if self.suggestions else {}
        return brief(self, "familiar", **best, hits=len(self.hits))

    def _repr_html_(self) -> str:
        return _fragment(self.hits, self)


def write_gallery(
    results: Results,
    path: Path | str,
    *,
    label: str | None = None,
    truth: str | None = None,
    differentials: Path | str | None = None,
) -> None:
    """Show the query and the hits. Given the `truth`, outline each by its value of `label`."""
    contents = _gallery(results, label, truth=truth, differentials=differentials)
    write_page(as_path(path), __package__, "gallery.html", **contents)


def write_consultation(consultation: Consultation, path: Path | str) -> None:
    """A report to print: the query, the suggested diagnoses, the notes and the hits."""
    contents = _gallery(consultation.hits, consultation.label, consultation)
    write_page(as_path(path), __package__, "consultation.html", today=date.today(), **contents)


def _fragment(results: Results, consultation: Consultation | None = None) -> str:
    """The first hits, as HTML whose styles leave the notebook around it alone."""
    label = consultation.label if consultation else None
    contents = _gallery(results[:_MOST_IN_A_NOTEBOOK], label, consultation)
    return render(__package__, "fragment.html", total=len(results), **contents)


def _gallery(
    results: Results,
    label: str | None,
    consultation: Consultation | None = None,
    truth: str | None = None,
    differentials: Path | str | None = None,
) -> dict[str, object]:
    """The values that the templates of a gallery, a report and a notebook's cell all need."""
    table, column = read_differentials(differentials), results.diagnosis_column(label)
    if truth and results.hits and column is None:
        log.warning(Message("No hit has a diagnosis to compare with. Name its column: {label}."))
    pictures, cards = hit_pictures(results.hits), []
    for hit in results.hits:
        diagnosis = hit.metadata.get(column or "", "")
        verdict = table.verdict(truth, diagnosis) if truth and diagnosis else None
        cards.append((hit, pictures.get(hit.rank), diagnosis, verdict))
    return {
        "by": results.by,
        "queries": [(view, query_picture(view)) for view in results.queries],
        "cards": cards,
        "column": column,
        "diagnoses": results.diagnoses(label),
        "truth": truth,
        "consultation": consultation,
        "ranking": results.ranking,
        "filters": results.filters,
        "caveat": results.caveat,
    }


def write_hits_csv(results: Results, path: Path | str) -> None:
    """A row for each hit, with its metadata and path. A refused query's begin with `refused`."""
    own = [*(refusal := results.refusal()), *_HIT_COLUMNS, "path"]
    theirs = list(dict.fromkeys(name for hit in results for name in hit.metadata))
    header = [*own, *(f"metadata_{name}" if name in own else name for name in theirs)]
    rows = (
        [*map((hit.to_json() | refusal).get, own), *map(hit.metadata.get, theirs)]
        for hit in results
    )
    write_csv(as_path(path), header, rows)


def write_hits_geojson(results: Results, folder: Path | str) -> list[Path]:
    """A file for each slide that has hits, to drop on it in QuPath. They replace earlier hits."""
    by_slide, placeless = defaultdict(list), []
    for hit in results:
        if hit.slide.kind == "patch" or hit.x is None or not hit.size_px or coords_in_um(hit.slide):
            placeless.append(hit.slide_id)
        else:
            by_slide[hit.slide_id].append(_annotation(hit))
    written = write_annotations(
        as_path(folder), "hits", by_slide, by_slide.__getitem__, clear_others=True
    )
    warn_about("hits are not places on a slide, so get no GeoJSON", placeless)
    return written


def _annotation(hit: Hit) -> dict[str, object]:
    assert hit.x is not None and hit.y is not None and hit.size_px
    x, y = hit.x - hit.slide.origin_x_px, hit.y - hit.slide.origin_y_px
    square = shapely.box(x, y, x + hit.size_px, y + hit.size_px)
    measurements = {"Rank": hit.rank, "Score": hit.score}
    return annotation(square, "Hit", "#553c8b", name=f"Hit {hit.rank}", measurements=measurements)
