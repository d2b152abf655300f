import numpy as np
import pytest

from detbake import Detections
from detbake.images import drawing


def draw(name):
    box = np.array([[10, 40, 90, 90]]), np.ones(1), np.zeros(1, int)
    return drawing.annotate(np.zeros((100, 100, 3), np.uint8), Detections(*box, [name], 100, 100)).tobytes()


@pytest.fixture
def system_fonts(monkeypatch):
    def forget():
        for function in (drawing._runs, drawing._font_with, drawing._font_files):
            function.cache_clear()

    forget()
    yield lambda *files: monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", lambda: list(map(str, files)))
    forget()


def test_a_missing_glyph_is_reported_once_with_what_to_install(system_fonts, caplog, tmp_path):
    (tmp_path / "damaged.ttf").write_bytes(b"no font")
    system_fonts(tmp_path / "damaged.ttf")
    assert draw("猫") == draw("猫") != draw("")
    (record,) = caplog.records
    assert "'猫'" in record.message
    assert "fonts-noto-cjk" in record.message


def test_alphabets_need_no_system_font(system_fonts, caplog):
    system_fonts()
    assert len({draw(name) for name in ("é", "ł", "ж", "λ")}) == 4
    assert not caplog.records
