import pytest

from detbake import InputError
from detbake.labels.names import read_names


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "épi\nno\n猫 cat"),
        ("a.names", "\ufeff# our classes\r\népi \r\n\r\nno\r\n猫 cat\r\n\r\n"),
        ("a.yaml", "\ufeffpath: data\r\nnames: [épi, no, 猫 cat]\r\n"),
        ("a.YML", "names:\n  2: 猫 cat\n  0: épi  # first\n  1: no\n"),
        ("a.json", '[\n\t"épi",\n\t"no",\n\t"\\u732b cat"\n]'),
        ("a.json", '{"1": "no", "0": "épi", "2": "猫 cat"}'),
    ],
)
def test_names_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_names(tmp_path / name) == ("épi", "no", "猫 cat")


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.txt", "épi".encode("cp1252"), "not UTF-8"),
        ("a.txt", "cat".encode("utf-16"), "not UTF-8"),
        ("a.txt", "cat".encode("utf-16-le"), "not UTF-8"),
        ("a.yaml", b"names: {1: cat, 2: dog}", "no name for class 0"),
        ("a.yaml", b"names: {0: cat, 1: }", "empty name for class 1"),
        ("a.yaml", b"names: [cat", "cannot parse"),
        ("a.yaml", b"names: [[cat]]", "not a list of text"),
    ],
)
def test_unclear_names_are_refused(tmp_path, name, contents, message):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(InputError, match=message):
        read_names(tmp_path / name)
