import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from pathembed.errors import CollectionBusyError, RecipeError, UsageError
from pathembed.store.collection import Collection
from pathembed.store.layout import Layout
from pathembed.store.maintenance import info, reindex
from pathembed.store.shards import writing_as_shard
from tests.support.slides import tissue_image, tissue_texture, write_svs
from tests.support.states import CloseVectors


def contents(folder):
    collection = Collection(folder)
    return {
        it.slide_id: (it.case_id, it.metadata, it.path, CloseVectors(collection.read(it).features))
        for it in collection.slides()
    }


def test_shards_side_by_side_make_what_one_run_does(run, slides, atlas, entry, tmp_path, caplog):
    write_svs(slides / "c.svs", tissue_image(1000, 1000, seed=3))
    for number in range(4):
        Image.fromarray(tissue_texture(150, 150, number)).save(slides / f"p{number}.png")
    table = tmp_path / "cases.csv"
    table.write_text("slide_id,case_id,site\na,one,lung\nc,one,skin\n")
    command = [sys.executable, "-m", "pathembed", "embed", slides, "-c", atlas, "--json"]
    command += ["--encoder", "tiny", "--repository", entry.path.parent, "--precision", "fp32"]
    shards = [
        subprocess.Popen([*command, "--metadata", table, "--shard", it], stdout=subprocess.PIPE)
        for it in ("1/3", "2/3", "3/3")
    ]
    assert [json.loads(shard.communicate()[0])["embedded"] for shard in shards] == [2, 2, 3]
    assert not Collection.exists(atlas)
    again = run(slides, shard="0/3")
    assert (again.embedded, again.skipped) == (0, 3)

    caplog.clear()
    assert reindex(atlas) == info(atlas).tiles
    assert not caplog.text and not list(Layout(atlas).handover_folder.iterdir())
    run(slides, collection=tmp_path / "single", metadata=table)
    assert contents(atlas) == contents(tmp_path / "single")
    assert contents(atlas)["c"][:2] == ("one", {"site": "skin"})


def test_a_later_embed_takes_the_files_in_and_does_the_rest(run, slides, atlas):
    run(slides / "a.svs", overlap=16)
    before, catalogue = contents(atlas), (atlas / "catalogue.sqlite").read_bytes()
    write_svs(slides / "c.svs", tissue_image(1000, 1000, seed=3))
    assert run(slides, shard="1/3").embedded == 1
    with pytest.raises(RecipeError, match="tiled another way"):
        run(slides, shard="2/3", overlap=0)
    assert (atlas / "catalogue.sqlite").read_bytes() == catalogue
    report = run(slides, index=True)
    assert (report.embedded, report.skipped) == (1, 2)
    assert list(contents(atlas)) == ["a", "b", "c"]
    np.testing.assert_array_equal(contents(atlas)["a"][3], before["a"][3])


def test_nothing_takes_files_in_while_a_shard_is_writing(run, slides, atlas):
    run(slides, shard="0/2")
    unfinished = atlas / "features" / ".unfinished.partial"
    with writing_as_shard(Layout(atlas), "1-of-2", "embed --shard 1/2"):
        unfinished.touch()
        for command in (lambda: reindex(atlas), lambda: run(slides, shard="1/2")):
            with pytest.raises(CollectionBusyError, match="--shard 1/2"):
                command()
        assert unfinished.exists()
    assert reindex(atlas) == info(atlas).tiles > 0


@pytest.mark.parametrize(
    "options",
    [
        {"shard": "4/3"},
        {"shard": "0/0"},
        {"shard": "/3"},
        {"shard": ""},
        {"shard": "0/2", "ray": "local"},
        {"shard": "0/2", "index_mode": "full"},
        {"shard": "0/2", "precision": "int8"},
    ],
)
def test_a_shard_that_makes_no_sense_is_refused(run, slides, atlas, options):
    with pytest.raises(UsageError, match="shard"):
        run(slides, **options)
    assert not atlas.exists()
