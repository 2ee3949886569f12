"""Embed whole-slide images in bulk, find similar cases and score slides.

Each name is imported on its first use, so that `import pathembed` takes no time.
"""

from importlib import import_module
from typing import TYPE_CHECKING

_NAMES_BY_MODULE = {
    "atlas": ["Atlas", "consult", "open", "search"],
    "benchmarking.machine": ["benchmark"],
    "quality.qc": ["qc"],
    "tissue.mapping": ["map_tissue"],
    "tissue.training": ["train_tissue"],
    "embedding.embed": ["embed"],
    "errors": ["PathembedError"],
    "store.exchange.dumping": ["dump_features"],
    "store.exchange.importing": ["import_features"],
    "store.exchange.merging": ["merge"],
    "export.encoder": ["export_encoder", "list_encoders"],
    "mil.comparison": ["compare_mil"],
    "mil.scorer": ["Scorer"],
    "mil.scoring": ["score_metrics", "score_slides"],
    "mil.training": ["train_mil"],
    "retrieval.evaluation_results": ["compare", "write_evaluations"],
    "retrieval.evaluation": ["evaluate"],
    "retrieval.hits": ["Hit"],
    "retrieval.queries": ["QueryImage"],
    "retrieval.results": [
        "Consultation",
        "Results",
        "write_consultation",
        "write_gallery",
        "write_hits_csv",
        "write_hits_geojson",
    ],
    "retrieval.search": ["SearchOptions"],
    "slides.geometry": ["Box"],
    "slides.planning": ["plan_slide"],
    "slides.slide": ["Slide", "open_slide"],
    "slides.tiling": ["Tiling"],
    "store.metadata": ["update_metadata"],
    "store.relinking": ["relink"],
    "training.probe": ["probe"],
    "training.stain_survey": ["survey_stains"],
    "training.train": ["train_encoder"],
    "serving.triton_server.launcher": ["serve"],
    "store.maintenance": ["doctor", "info", "reindex"],
    "store.removal": ["remove"],
    "web.server": ["ui"],
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

if TYPE_CHECKING:
    from pathembed.atlas import Atlas as Atlas
    from pathembed.atlas import consult as consult
    from pathembed.atlas import open as open
    from pathembed.atlas import search as search
    from pathembed.benchmarking.machine import benchmark as benchmark
    from pathembed.embedding.embed import embed as embed
    from pathembed.errors import PathembedError as PathembedError
    from pathembed.export.encoder import export_encoder as export_encoder
    from pathembed.export.encoder import list_encoders as list_encoders
    from pathembed.mil.comparison import compare_mil as compare_mil
    from pathembed.mil.scorer import Scorer as Scorer
    from pathembed.mil.scoring import score_metrics as score_metrics
    from pathembed.mil.scoring import score_slides as score_slides
    from pathembed.mil.training import train_mil as train_mil
    from pathembed.quality.qc import qc as qc
    from pathembed.retrieval.evaluation import evaluate as evaluate
    from pathembed.retrieval.evaluation_results import compare as compare
    from pathembed.retrieval.evaluation_results import write_evaluations as write_evaluations
    from pathembed.retrieval.hits import Hit as Hit
    from pathembed.retrieval.queries import QueryImage as QueryImage
    from pathembed.retrieval.results import Consultation as Consultation
    from pathembed.retrieval.results import Results as Results
    from pathembed.retrieval.results import write_consultation as write_consultation
    from pathembed.retrieval.results import write_gallery as write_gallery
    from pathembed.retrieval.results import write_hits_csv as write_hits_csv
    from pathembed.retrieval.results import write_hits_geojson as write_hits_geojson
    from pathembed.retrieval.search import SearchOptions as SearchOptions
    from pathembed.serving.triton_server.launcher import serve as serve
    from pathembed.slides.geometry import Box as Box
    from pathembed.slides.planning import plan_slide as plan_slide
    from pathembed.slides.slide import Slide as Slide
    from pathembed.slides.slide import open_slide as open_slide
    from pathembed.slides.tiling import Tiling as Tiling
    from pathembed.store.exchange.dumping import dump_features as dump_features
    from pathembed.store.exchange.importing import import_features as import_features
    from pathembed.store.exchange.merging import merge as merge
    from pathembed.store.maintenance import doctor as doctor
    from pathembed.store.maintenance import info as info
    from pathembed.store.maintenance import reindex as reindex
    from pathembed.store.metadata import update_metadata as update_metadata
    from pathembed.store.relinking import relink as relink
    from pathembed.store.removal import remove as remove
    from pathembed.tissue.mapping import map_tissue as map_tissue
    from pathembed.tissue.training import train_tissue as train_tissue
    from pathembed.training.probe import probe as probe
    from pathembed.training.stain_survey import survey_stains as survey_stains
    from pathembed.training.train import train_encoder as train_encoder
    from pathembed.web.server import ui as ui

    __version__: str
else:
    # `open` stays out, or `from pathembed import *` would hide Python's own.
    __all__ = sorted(_MODULES.keys() - {"open"})

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version(__name__)
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}", name=name)
        from pathembed.support.dependencies import needed_for

        with needed_for(f"pathembed.{name}"):
            return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*_MODULES, "__version__"]
