"""New collections cut the tiles that their model was trained on."""

import logging
from dataclasses import replace
from pathlib import Path

import pytest

from pathembed.embedding.embed import embed
from pathembed.export.backbone import Backbone
from pathembed.export.catalogue import AVERAGE, Blueprint
from pathembed.export.field_of_view import default_tiling
from pathembed.export.repository.entry import DESCRIPTION_FILE
from pathembed.slides.discovery import Source
from pathembed.store.collection import Collection
from pathembed.training.recipes import recipe_for
from pathembed.training.settings import Settings
from pathembed.training.train import with_scale
from tests.support.models import tiny_entry
from tests.support.slides import tissue_image, write_svs


@pytest.mark.parametrize(
    ("side_px", "data", "expected"),
    [
        (None, {}, ((200,), 400)),
        (None, {"mpp": 0.25}, ((100,), 400)),
        (None, {"field_um": (226, 905)}, ((226, 905), 400)),
        (150, {"mpp": 0.495}, ((74.25,), 150)),
        (150, {}, ((), None)),
    ],
)
def test_a_run_records_what_its_tiles_show(side_px, data, expected):
    start = Backbone(
        network=None, blueprint=Blueprint("x", AVERAGE), input_px=224, field_um=(1,), tile_px=2
    )
    sources = [Source("a", Path("a"), "patch" if side_px else "slide")]
    found = with_scale(
        start, sources, side_px, Settings(**data), recipe_for(Settings(preset="published"))
    )
    assert (found.field_um, found.tile_px) == expected


@pytest.mark.parametrize(
    ("field_um", "given", "sizes_um"),
    [
        ((), {}, (32,)),
        ((200,), {}, (200,)),
        ((200,), {"mpp": 1}, (400,)),
        ((226, 905), {}, (226, 905)),
        ((226, 905), {"tile_px": 100}, (50,)),
    ],
)
def test_options_overrule_the_models_fields(tmp_path, field_um, given, sizes_um):
    model = tiny_entry(tmp_path, input_px=64).description
    model = replace(model, field_um=field_um, tile_px=400 if field_um else None)
    assert default_tiling(model, given).sizes_um == sizes_um


def test_only_a_new_collection_takes_the_field_and_says_so(tmp_path, caplog):
    entry = tiny_entry(tmp_path / "models", input_px=64)
    image = tissue_image(512, 512)

    def side_px(collection, slide_id, **options):
        caplog.clear()
        slide = write_svs(tmp_path / f"{slide_id}.svs", image, mpp=0.5)
        options |= {"encoder": entry.path, "index": False, "precision": "fp32", "workers": 1}
        with caplog.at_level(logging.INFO, "pathembed"):
            embed(slide, tmp_path / collection, **options)
        stored = Collection(tmp_path / collection)
        return {size for it in stored.slides() for size in stored.read(it).size_px}

    trained = replace(entry.description, mpp=0.5, field_um=(64,), tile_px=128)
    (entry.path / DESCRIPTION_FILE).write_text(trained.to_json())
    assert side_px("own", "a") == {128}
    assert "tiles of 64 µm, as tiny was trained on" in caplog.text
    assert side_px("other", "b", tile_size=64) == {64}
    assert "trained on tiles of 64 µm, and this collection's show 32 µm" in caplog.text
    assert side_px("other", "c") == {64}
    assert "trained on" not in caplog.text
