import pytest
from PIL import Image

import pathembed
from pathembed.store.writer import Writer
from tests.support.models import tiny_entry
from tests.support.slides import tissue_texture


def test_patches_resume_from_the_last_save(tmp_path, monkeypatch):
    (tmp_path / "patches").mkdir()
    for seed in range(150):
        Image.fromarray(tissue_texture(32, 32, seed)).save(tmp_path / f"patches/{seed:03}.png")
    options = {"encoder": tiny_entry(tmp_path / "models").path, "precision": "fp32"}

    def embed(name):
        return pathembed.embed(tmp_path / "patches", tmp_path / name, **options)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr("pathembed.embedding.pipeline._SAVE_PATCHES_S", 0)
        patched.setattr("pathembed.embedding.pipeline._SAVE_PATCHES_SHARE", 0)
        patched.setattr(Writer, "register", interrupt)
        embed("resumed")
    assert 0 < embed("resumed").skipped < 150 == embed("whole").embedded
    resumed, whole = (pathembed.open(tmp_path / name) for name in ("resumed", "whole"))
    for name in ("000.png", "149.png"):
        assert resumed.features(name) == pytest.approx(whole.features(name), abs=1e-5)
