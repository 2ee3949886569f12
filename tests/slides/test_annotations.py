import gzip
import json
import zipfile

import numpy as np
import pytest
import shapely
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pathembed.errors import SlideError, UsageError
from pathembed.slides import annotations
from pathembed.slides.annotations import find_annotations, read_annotations
from pathembed.slides.planning import plan_slide
from pathembed.slides.slide import open_slide
from pathembed.slides.tiling import Tiling
from tests.slides.common import corners, planned
from tests.support.slide_formats import write_scn, write_vms
from tests.support.slides import glass_image, tissue_texture, write_svs

seeded = settings(derandomize=True, deadline=None, max_examples=60)
CENTRE_NM = (4_000_000, -1_500_000)


def square(column, row, tiles):
    return list(
        shapely.box(*np.array([column, row, column + tiles, row + tiles]) * 224).exterior.coords
    )


def block(column, row, tiles):
    return {((column + i) * 224, (row + j) * 224) for i in range(tiles) for j in range(tiles)}


def feature(label, *rings, **properties):
    properties["classification"] = {"name": label}
    geometry = {"type": "Polygon", "coordinates": rings}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def qupath(label, ring):
    return json.dumps({"type": "FeatureCollection", "features": [feature(label, ring)]})


def asap(label, ring):
    points = "".join(f'<Coordinate Order="{i}" X="{x}" Y="{y}"/>' for i, (x, y) in enumerate(ring))
    return (
        f'<ASAP_Annotations><Annotations><Annotation Type="Polygon" PartOfGroup="{label}">'
        f"<Coordinates>{points}</Coordinates></Annotation></Annotations></ASAP_Annotations>"
    )


def aperio_region(ring, attributes=""):
    points = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in ring)
    return f"<Region {attributes}><Vertices>{points}</Vertices></Region>"


def aperio(label, ring, more=""):
    regions = f"<Regions>{aperio_region(ring)}{more}</Regions>"
    return f'<Annotations><Annotation Name="{label}">{regions}</Annotation></Annotations>'


def ndpa(label, ring):
    in_nm = (np.array(ring) - (560, 448)) * 500 + CENTRE_NM
    points = "".join(f"<point><x>{x}</x><y>{y}</y></point>" for x, y in in_nm)
    return (
        f'<annotations><ndpviewstate><title>{label}</title><annotation type="freehand">'
        f"<closed>1</closed><pointlist>{points}</pointlist></annotation></ndpviewstate></annotations>"
    )


FORMATS = {"q.geojson": qupath, "asap.xml": asap, "aperio.xml": aperio, "h.ndpa": ndpa}


@pytest.fixture(scope="module")
def hamamatsu(tmp_path_factory):
    path = tmp_path_factory.mktemp("vms") / "h.vms"
    with open_slide(write_vms(path, tissue_texture(1120, 896), CENTRE_NM)) as slide:
        yield slide


def written(path, content):
    path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return path


def labelled(plan):
    return dict(zip(map(tuple, plan.coords.tolist()), plan.labels, strict=True))


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_limits_and_labels_the_tiles(tmp_path, hamamatsu, name):
    path = written(tmp_path / name, FORMATS[name]("Tümor", square(2, 1, 2)))
    assert labelled(planned(hamamatsu.path, path)) == dict.fromkeys(block(2, 1, 2), "Tümor")


@seeded
@given(st.lists(st.tuples(st.integers(-50, 2000), st.integers(-50, 2000)), min_size=3, max_size=9))
@example([(1, 1), (0, 0), (0, 1), (1, 1), (0, 0), (0, -1)])
def test_any_scribble_is_one_valid_shape_in_every_format(hamamatsu, ring):
    folder = hamamatsu.path.parent
    areas = []
    for name, write in FORMATS.items():
        regions = read_annotations(written(folder / name, write("a", ring)), hamamatsu)
        assert all(region.shape.is_valid for region in regions)
        areas.append(sum(region.shape.area for region in regions))
    assert areas == pytest.approx([areas[0]] * 4, abs=1e-3)
    if shapely.Polygon(ring).is_valid:
        assert areas[0] == pytest.approx(shapely.Polygon(ring).area)


@settings(seeded, max_examples=400)
@given(
    name=st.sampled_from(list(FORMATS)),
    at=st.integers(0, 400),
    length=st.integers(0, 12),
    junk=st.sampled_from(["", "null", "1e999", "NaN", "[]", "{}", '"', "-", "<a/>", "\0"]),
)
def test_a_mangled_file_is_read_or_refused_clearly(hamamatsu, name, at, length, junk):
    text = FORMATS[name]("a", square(0, 0, 2))
    path = written(hamamatsu.path.with_name(name), text[:at] + junk + text[at + length :])
    try:
        assert all(region.shape.is_valid for region in read_annotations(path, hamamatsu))
    except SlideError as error:
        assert name in str(error)


def test_holes_are_respected(tmp_path, full_slide):
    outer, hole = square(1, 1, 5), square(2, 2, 3)
    for name, content in {
        "ring.json": feature("a", outer, hole),
        "ignored.json": [feature("a", outer), feature("Ignore*", hole)],
        "negative.xml": aperio("a", outer, aperio_region(hole, 'NegativeROA="1"')),
    }.items():
        plan = planned(full_slide, written(tmp_path / name, content))
        assert corners(plan) == block(1, 1, 5) - block(2, 2, 3)


def test_the_inner_region_names_a_tile_and_detections_do_not(tmp_path, full_slide):
    regions = [
        feature("Tumor", square(1, 1, 1)),
        feature("Stroma", square(0, 0, 3)),
        feature("Cell", square(5, 5, 2), objectType="detection"),
        {"type": "Feature", "geometry": {"type": "Point", "coordinates": [9, 9]}},
    ]
    plan = planned(full_slide, written(tmp_path / "a.json", regions))
    assert labelled(plan) == dict.fromkeys(block(0, 0, 3), "Stroma") | {(224, 224): "Tumor"}


def test_round_regions(tmp_path, hamamatsu):
    oval = aperio("a", [], aperio_region([(100, 100), (500, 300)], 'Type="2"'))
    circle = (
        '<annotations><ndpviewstate><annotation type="circle"><x>4000000</x><y>-1500000</y>'
        "<radius>50000</radius></annotation></ndpviewstate></annotations>"
    )
    for content, bounds in ((oval, (100, 100, 500, 300)), (circle, (460, 348, 660, 548))):
        (region,) = read_annotations(written(tmp_path / "a.xml", content), hamamatsu)
        assert region.shape.bounds == pytest.approx(bounds)
        assert region.shape.area / shapely.box(*bounds).area == pytest.approx(np.pi / 4, 0.01)


def test_decimal_commas_and_byte_order_marks(tmp_path, hamamatsu):
    for name, text in (
        ("a.xml", asap("a", square(0, 0, 1)).replace(".0", ",0")),
        ("a.json", qupath("a", square(0, 0, 1))),
    ):
        for encoding in ("utf-8-sig", "utf-16"):
            (tmp_path / name).write_text(text, encoding)
            assert read_annotations(tmp_path / name, hamamatsu)[0].shape.area == 224**2


@pytest.mark.parametrize(("name", "label"), [("a\nb\0", "a b"), (" ", "Unclassified")])
def test_a_label_is_one_line_of_text(tmp_path, hamamatsu, name, label):
    path = written(tmp_path / "a.json", qupath(name, square(0, 0, 1)))
    assert read_annotations(path, hamamatsu)[0].label == label


def test_glass_counts_only_where_it_is_drawn_as_tissue(tmp_path):
    slide = write_svs(tmp_path / "a.svs", glass_image(900, 900))
    tumour, tissue = feature("Tumor", square(0, 0, 1)), feature("Tissue", square(0, 0, 2))
    assert len(planned(slide, written(tmp_path / "a.json", [tumour]))) == 0
    plan = planned(slide, written(tmp_path / "a.json", [tumour, tissue]))
    assert labelled(plan) == dict.fromkeys(block(0, 0, 2), "Tissue") | {(0, 0): "Tumor"}


def test_qupath_counts_from_the_bounds_corner_in_and_out(tmp_path, scene):
    path = write_scn(tmp_path / "a.scn", scene, (2240, 1120))
    drawn = written(tmp_path / "a.geojson", qupath("a", square(1, 1, 2)))
    assert corners(planned(path, drawn)) == block(11, 6, 2)
    with open_slide(path) as slide:
        plan = plan_slide(slide, Tiling())
    assert shapely.from_geojson(plan.tissue_geojson).bounds == pytest.approx(
        (48, 38, 1152, 922), abs=35
    )
    fed_back = planned(path, written(tmp_path / "mask.geojson", plan.tissue_geojson))
    assert np.array_equal(fed_back.coords, plan.tiles.coords)


def test_a_file_without_regions_gives_no_tiles_and_a_warning(tmp_path, full_slide, caplog):
    plan = planned(full_slide, written(tmp_path / "a.xml", "<ASAP_Annotations/>"))
    assert (len(plan), plan.labels) == (0, ())
    assert "holds no region" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", qupath("a", square(50, 50, 2)), "outside"),
        ("a.json", '{"scanner": "x"}', "not a GeoJSON"),
        ("a.json", "[" * 100_000 + "]" * 100_000, "nested deeper"),
        ("a.json", "[" * 40 + "]" * 40, "nested deeper"),
        ("a.xml", "<a>" * 100_000, "nested deeper"),
        ("a.xml", "<html/>", "no known annotation format"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><Annotations>&b;</Annotations>', "Entities"),
        ("a.xml", "", "cannot be read"),
        ("a.ndpa", ndpa("a", square(0, 0, 1)), "Hamamatsu file"),
    ],
    ids=lambda value: value[:20],
)
def test_wrong_files_are_refused_with_their_cause(tmp_path, full_slide, name, content, cause):
    with pytest.raises(SlideError, match=cause):
        planned(full_slide, written(tmp_path / name, content))


def test_size_limits(tmp_path, full_slide):
    with (tmp_path / "large.json").open("wb") as file:
        file.truncate(65 * 2**20)
    with pytest.raises(SlideError, match="limit of 64 MB"):
        planned(full_slide, tmp_path / "large.json")
    many = aperio("a", [], "<Region/>" * 50_000)
    with pytest.raises(SlideError, match="limit of 50,000"):
        planned(full_slide, written(tmp_path / "many.xml", many))


def test_files_are_found_by_slide_id(tmp_path):
    (tmp_path / "p1").mkdir()
    for name in ("a.1.xml", "a.1.geojson", "a.xml", "b.ndpi.ndpa", "C.XML", "p1/s.json", "s.json"):
        (tmp_path / name).touch()
    expected = {"a.1": "a.1.geojson", "a.svs": "a.xml", "b": "b.ndpi.ndpa", "C": "C.XML"}
    for slide_id, name in {**expected, "p1/s": "p1/s.json"}.items():
        assert find_annotations(tmp_path, slide_id) == tmp_path / name
    for slide_id in ("a.2", "p2/s", "p1/../a", "x" * 300):
        assert find_annotations(tmp_path, slide_id) is None
    with pytest.raises(UsageError, match="needs a folder"):
        find_annotations(tmp_path / "gone", "a")


def halo(*regions):
    drawn = "".join(
        f'<Region Type="{kind}" NegativeROA="{hole}"><Vertices>'
        + "".join(f'<V X="{x * 224}" Y="{y * 224}"/>' for x, y in points)
        + "</Vertices></Region>"
        for kind, hole, points in regions
    )
    layer = f'<Annotation Name="Tumor"><Regions>{drawn}</Regions></Annotation>'
    return f"<Annotations>{layer}</Annotations>"


@pytest.mark.parametrize("name", ["full.xml", "full.annotations"])
def test_halo_shapes_and_holes(tmp_path, full_slide, name):
    (tmp_path / name).write_text(
        halo(
            ("Rectangle", 0, [(0, 0), (3, 3)]),
            ("Polygon", 1, [(1, 1), (2, 1), (2, 2), (1, 2)]),
            ("Ellipse", 0, [(5, 5), (7, 7)]),
            ("Ruler", 0, [(0, 5), (3, 5), (3, 8)]),
        )
    )
    plan = planned(full_slide, find_annotations(tmp_path, "full"))
    assert corners(plan) == (block(0, 0, 3) - block(1, 1, 1)) | block(5, 5, 2)
    assert set(plan.labels) == {"Tumor"}


def test_packed_files_are_read_up_to_the_limit(tmp_path, full_slide, monkeypatch):
    text = qupath("Tumor", square(1, 1, 2))
    (tmp_path / "a.svs.geojson.gz").write_bytes(gzip.compress(text.encode()))
    with zipfile.ZipFile(tmp_path / "b.geojson.zip", "w") as archive:
        archive.writestr("b.geojson", text)
    for name in "ab":
        assert corners(planned(full_slide, find_annotations(tmp_path, name))) == block(1, 1, 2)
    monkeypatch.setattr(annotations, "ANNOTATION_BYTES", len(text) - 1)
    with pytest.raises(SlideError, match="larger than the limit"):
        planned(full_slide, find_annotations(tmp_path, "a"))


@pytest.mark.parametrize("as_text", [json.dumps, repr])
def test_a_class_that_became_text_is_still_a_class(tmp_path, full_slide, as_text):
    features = [feature("Tumor", square(0, 0, 2)), feature("Ignore*", square(0, 0, 1))]
    for it in features:
        it["properties"]["classification"] = as_text(it["properties"]["classification"])
    (tmp_path / "a.geojson").write_text(json.dumps(features))
    assert planned(full_slide, tmp_path / "a.geojson").labels == ("Tumor",) * 3


def labels_of(slide, path, features):
    path.write_text(json.dumps(features))
    plan = planned(slide, path)
    return dict(zip(map(tuple, plan.coords.tolist()), plan.labels, strict=True))


@pytest.mark.parametrize("middle", ["Stroma", "Ignore*"])
def test_the_innermost_of_nested_regions_wins(tmp_path, full_slide, middle):
    rings = [("Tumor", 2, 2), ("Tumor", 0, 6), (middle, 1, 4)]
    features = [feature(name, square(at, at, tiles)) for name, at, tiles in rings]
    band = dict.fromkeys(block(1, 1, 4) - block(2, 2, 2), middle)
    expected = dict.fromkeys(block(0, 0, 6) - band.keys(), "Tumor")
    expected |= band if middle == "Stroma" else {}
    assert labels_of(full_slide, tmp_path / "a.json", features) == expected


@pytest.mark.parametrize(
    ("properties", "label"),
    [
        ({"type": "roi", "name": "Tumor"}, "Tumor"),
        ({"type": 0}, "0"),
        ({"type": "annotation", "label": "Tumor"}, "Tumor"),
        ({"classification": {"name": "Tumor\u00a0 bed\u200b"}}, "Tumor bed"),
        ({"objectType": "tmaCore", "name": "A-1", "isMissing": False}, "A-1"),
        ({"objectType": "tmaCore", "name": "A-2", "isMissing": True}, None),
    ],
)
def test_the_class_is_read_where_each_tool_keeps_it(tmp_path, full_slide, properties, label):
    features = [feature("", square(0, 0, 2)) | {"properties": properties}]
    found = labels_of(full_slide, tmp_path / "a.json", [*features, feature("B", square(4, 4, 1))])
    assert found == dict.fromkeys(block(0, 0, 2) if label else (), label) | {(896, 896): "B"}


def test_a_region_that_only_overlaps_an_ignored_one_is_cut_by_it(tmp_path, full_slide):
    drawn = [("Tissue", 0, 6), ("Ignore*", 0, 4), ("Tumor", 2, 3)]
    features = [feature(name, square(at, at, tiles)) for name, at, tiles in drawn]
    found = labels_of(full_slide, tmp_path / "a.json", features)
    assert {at for at in found if found[at] == "Tumor"} == block(2, 2, 3) - block(0, 0, 4)


SCRIBBLE = {
    "type": "Polygon",
    "coordinates": np.random.default_rng(0).random((1, 2000, 2)).tolist(),
}


@pytest.mark.parametrize(
    ("geometry", "classification", "cause"),
    [
        (SCRIBBLE, "Tumor", "more crossings than the limit of 9,000"),
        (None, "{'name': [" + "0," * 2**19 + "]}", "limit of 524,288"),
        (None, "Tumor" * 1000, "name of a class is over the limit"),
    ],
    ids=["crossings", "property", "name"],
)
def test_what_would_exhaust_the_machine_is_refused(
    tmp_path, full_slide, geometry, classification, cause
):
    drawn = feature("", square(0, 0, 2)) | {"properties": {"classification": classification}}
    with pytest.raises(SlideError, match=cause):
        labels_of(
            full_slide, tmp_path / "a.json", [drawn | {"geometry": geometry or drawn["geometry"]}]
        )
