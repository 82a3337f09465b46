import re

import pytest

from cvfinetune._text import read_text, read_yaml
from cvfinetune.errors import UserError


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        path = tmp_path / "file.yml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode(encoding))
        return path

    return save


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_is_the_same_however_it_was_saved(saved, encoding, newline):
    text = "1 cigüeña/año nuevo.jpg\n2 Möwe/Größe.jpg\n"
    assert read_text(saved(text.replace("\n", newline), encoding)) == text


def test_japanese_windows_text(saved):
    text = "1 すずめ/写真.jpg\n2 カラス/写真.jpg\n"
    assert read_text(saved(text, "cp932")) == text


@pytest.mark.parametrize(
    "text", ["", "0 bird\n1 bird\n4 Pic épeiche\n", "folder: vögel\n# 数据\n", "0 été/é_#$%.jpg\n"]
)
def test_valid_utf8_is_never_taken_for_another_encoding(saved, text):
    assert read_text(saved(text)) == text


def test_what_is_no_text_file_is_named(saved, tmp_path):
    for path in (tmp_path / "missing.txt", tmp_path, saved(b"PK\x03\x04\0\0" + bytes(range(256)))):
        with pytest.raises(UserError, match=re.escape(str(path))):
            read_text(path)


def test_exponents_are_numbers_at_any_depth(saved):
    content = read_yaml(saved("a: 1e-4\nb: {c: [5E3, -2.5e3, '1e-4', 1e, e5]}"))
    assert content == {"a": 1e-4, "b": {"c": [5000.0, -2500.0, "1e-4", "1e", "e5"]}}


def test_anchors_and_repeated_merge_keys(saved):
    text = "a: &a {x: 1, y: 1, z: 1}\nb: &b {z: 2}\nc:\n  <<: *a\n  <<: *b\n  y: 3\n"
    assert read_yaml(saved(text))["c"] == {"x": 1, "y": 3, "z": 2}


@pytest.mark.parametrize("text", ["a:\n\tb:\n\t\tc:\t1\t\n", "a:\n\xa0 b:\n\xa0 \xa0 c:\xa01\n"])
def test_tabs_and_no_break_spaces(saved, text):
    assert read_yaml(saved(text)) == {"a": {"b": {"c": 1}}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: c: d\n", "line 2"),
        ("a:\n  b: 1\n  c: 2\n  b: 3\n", "line 4: the key 'b' is already on line 2"),
        ("a:\n    b:\n\tc: 1\n", "line 3: tabs and spaces"),
        ("a: 1\nb: !!python/name:os.getcwd\n", "line 2"),
        ("a: 1\nb: !!int many\n", "line 2: 'many' is not a valid int"),
        ("a: 1\nb: \x07\n", "line 2"),
        ("a: &a [*a]\n", "line 1: the alias"),
        ("a: [1,\n", "line 2"),
    ],
)
def test_errors_name_file_and_line(saved, text, message):
    with pytest.raises(UserError, match=rf"file\.yml, {message}"):
        read_yaml(saved(text))


def nested_aliases(template):
    levels = [f"k{i + 1}: &k{i + 1} " + template % ", ".join([f"*k{i}"] * 9) for i in range(12)]
    return "\n".join(["k0: &k0 {a: 1}", *levels])


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (nested_aliases("[%s]"), "200,000 values"),
        (nested_aliases("{<<: [%s]}"), "200,000 values"),
        ("[" * 5000, "50 levels"),
        ("- a\n" * 300_000, "1,000,000 bytes"),
    ],
    ids=["aliases", "merges", "depth", "size"],
)
def test_limits_are_named(saved, text, limit):
    with pytest.raises(UserError, match=f"limit of {limit}"):
        read_yaml(saved(text))
