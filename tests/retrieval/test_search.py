import shutil

import numpy as np
import pytest

from pathembed.atlas import Atlas, search
from pathembed.errors import CollectionError, RecipeError, UsageError
from pathembed.retrieval import shortlist
from pathembed.slides.geometry import Box
from pathembed.store.metadata import update_metadata
from tests.support.collections import make_collection, random_bags

FIRST_TILE = {"slide": "s00", "region": Box(0, 0, 224, 224)}


def cosines(first, second):
    first, second = (it / np.linalg.norm(it, axis=1, keepdims=True) for it in (first, second))
    return first @ second.T


def places(results):
    return [(hit.slide_id, hit.y // 224 * 10 + hit.x // 224) for hit in results.hits]


@pytest.mark.parametrize("exact", [False, True])
def test_plain_search_gives_numpys_neighbours_in_other_cases(atlas, bags, exact):
    scored = [
        (-score, name, row)
        for name, bag in list(bags.items())[2:]
        for row, score in enumerate(cosines(bags["s00"][:1], bag)[0])
    ]
    results = search(atlas, **FIRST_TILE, k=15, plain=True, exact=exact)
    assert places(results) == [(name, row) for _, name, row in sorted(scored)[:15]]
    assert results.hits[0].score == pytest.approx(-min(scored)[0], abs=1e-5)


def test_the_default_ranking_is_the_cosine_about_the_collections_mean(atlas, bags):
    units = {name: bag / np.linalg.norm(bag, axis=1, keepdims=True) for name, bag in bags.items()}
    mean = np.concatenate(list(units.values())).mean(axis=0)
    others = np.concatenate(list(units.values())[2:])
    expected = np.sort(cosines(units["s00"][:1] - mean, others - mean)[0])[:-11:-1]
    hits = search(atlas, **FIRST_TILE).hits
    assert [hit.score for hit in hits] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("by", ["tile", "slide", "case"])
@pytest.mark.parametrize("query", [FIRST_TILE, {"slide": "s03"}])
def test_the_index_gives_the_ranking_over_all_rows(atlas, by, query, monkeypatch):
    monkeypatch.setattr(shortlist, "_FLOATS_IN_A_QUICK_SCAN", 0)
    indexed, scanned = (search(atlas, **query, by=by, k=7, exact=it) for it in (False, True))
    assert places(indexed) == places(scanned)


def test_by_case_gives_k_cases_each_by_its_best_tile(atlas, bags, metadata):
    best = {}
    for name, bag in list(bags.items())[2:]:
        case = metadata[name]["case_id"]
        best[case] = max(best.get(case, -1), cosines(bags["s00"][:1], bag).max())
    results = search(atlas, **FIRST_TILE, by="case", k=11, plain=True)
    assert [hit.case_id for hit in results.hits] == sorted(best, key=best.get, reverse=True)
    assert results.diagnoses() == {"Cyst, dentigerous": 4, "Ameloblastoma": 4, "Warthin’s tumor": 3}


def test_a_whole_slide_scores_the_mean_of_its_tiles_best_matches(atlas, bags):
    (hit,) = search(atlas, slide="s00", by="slide", k=1, plain=True).hits
    means = {name: cosines(bags["s00"], bags[name]).max(axis=1).mean() for name in list(bags)[2:]}
    assert (hit.slide_id, hit.score) == (
        max(means, key=means.get),
        pytest.approx(max(means.values()), abs=1e-5),
    )


def test_the_own_case_is_searched_on_request(atlas):
    best = search(atlas, **FIRST_TILE, include_own_case=True)
    assert (places(best)[0], best.hits[0].score) == (("s00", 0), pytest.approx(1, abs=1e-5))


@pytest.mark.parametrize(
    ("where", "numbers"),
    [
        (["age=33"], [3]),
        (["Age=33,35.0"], [3, 5]),
        (["age=50.."], [20, 21, 22, 23]),
        (["age>=40", "age<42"], [10, 11]),
        (["diagnosis=Cyst, dentigerous", "age<=39"], [2, 3, 8, 9]),
        (["diagnosis=Cyst, dentigerous,Ameloblastoma", "age<36"], [2, 3, 4, 5]),
        (["diagnosis!=Warthin’s tumor", "age<36"], [2, 3, 4, 5]),
        (["case_id=c04", "magnification=20"], [8, 9]),
        (["magnification=40"], []),
        (["diagnosis=x\" or '1'='1"], []),
    ],
)
def test_where_selects_slides(atlas, where, numbers):
    hits = search(atlas, **FIRST_TILE, by="slide", k=30, where=where).hits
    assert sorted(hit.slide_id for hit in hits) == [f"s{number:02}" for number in numbers]


def test_corrected_metadata_is_searched_at_once_and_stays_text(tmp_path, bags):
    collection = make_collection(tmp_path / "atlas", bags, index=True)
    (tmp_path / "t.csv").write_text('slide_id,note\ns05,"a ""b"" \' or 1=1; --"\ns06,007\ns07,7\n')
    update_metadata(collection.folder, tmp_path / "t.csv")
    for value, slide_id in {'a "b" \' or 1=1; --': "s05", "007": "s06", "7": "s07"}.items():
        hits = search(collection.folder, slide="s00", by="slide", where=f"note={value}").hits
        assert [hit.slide_id for hit in hits] == [slide_id]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "site=lip"}, "no column 'site'. Its columns are: age, case_id, diagnosis"),
        ({"where": "age"}, "is not a condition"),
        ({"where": "age>old"}, "needs a number"),
        ({"where": "age=60..40"}, "lower end first"),
        ({"k": 0}, "1 or more"),
        ({"images": b"x"}, "either images .* or `slide`"),
    ],
)
def test_a_wrong_request_names_its_fault(atlas, options, message):
    with pytest.raises(UsageError, match=message):
        search(atlas, slide="s00", **options)


def test_an_empty_collection_and_an_unknown_slide_are_named(tmp_path, atlas):
    empty = make_collection(tmp_path, {"blank": np.empty((0, 8))})
    with pytest.raises(CollectionError, match="holds no tiles"):
        search(empty.folder, slide="blank")
    with pytest.raises(CollectionError, match="no slide 'nope'"):
        search(atlas, slide="nope")


def test_whole_slides_that_no_shortlist_tells_apart_are_ranked_exactly(tmp_path):
    bags = random_bags({f"s{number:03}": 80 for number in range(100)}, dim=32)
    folder = make_collection(tmp_path, bags, index=True).folder
    for query in ("s000", "s001", "s002", "s003"):
        others = {name: bag for name, bag in bags.items() if name != query}
        rows = ((np.arange(64) + 0.5) * 80 / 64).astype(int)
        means = {
            name: cosines(bags[query][rows], bag).max(axis=1).mean() for name, bag in others.items()
        }
        hits = search(folder, slide=query, by="case", k=3, plain=True).hits
        assert [hit.slide_id for hit in hits] == sorted(means, key=means.get, reverse=True)[:3]


@pytest.mark.parametrize("where", ["diagnosis!=amelobastoma", "diagnosis=Ameloblastoma,cyst"])
def test_a_value_that_nothing_has_is_named(atlas, where, caplog):
    assert search(atlas, **FIRST_TILE, where=where).hits
    assert f"Nothing has diagnosis={where.split('=')[1].split(',')[-1]}." in caplog.text


def test_an_open_atlas_refuses_a_collection_that_was_made_anew(tmp_path):
    folder = make_collection(tmp_path / "c", random_bags({"a": 2, "b": 2})).folder
    with Atlas(folder) as searcher:
        assert searcher.search(slide="a").hits
        shutil.rmtree(folder)
        make_collection(folder, random_bags({"a": 2, "b": 2}, dim=8))
        with pytest.raises(RecipeError, match="made anew"):
            searcher.search(slide="a")
