import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoutwatch.errors import UsageError
from shoutwatch.outputs import check_output
from shoutwatch.terminal import escape_text

SIGNATURE = rb"\Aours\n"


@pytest.mark.parametrize("content", [None, "", "ours\n1,2\n"])
def test_accepts_new_path_or_previous_output(tmp_path, content):
    if content is not None:
        (tmp_path / "a").write_text(content)
    assert check_output(tmp_path / "a", SIGNATURE) is None


def test_rejects_unrelated_paths(tmp_path):
    (tmp_path / "notes").write_text("not ours\n")
    (tmp_path / "directory").mkdir()
    (tmp_path / "link").symlink_to("nowhere")
    for path in tmp_path.iterdir():
        with pytest.raises(UsageError, match=f"{path.name} was not written by this command"):
            check_output(path, SIGNATURE)


def test_rejects_output_that_is_an_input(tmp_path):
    (tmp_path / "a").write_text("ours\n")
    (tmp_path / "b").symlink_to("a")
    with pytest.raises(UsageError, match="an input too"):
        check_output(tmp_path / "a", SIGNATURE, [tmp_path / "b"])


@settings(derandomize=True, deadline=None)
@given(st.text(st.characters(categories=["Cc", "Cs", "Zl", "Zp", "Ll"])))
def test_escapes_all_control_codes(text):
    assert escape_text(text).isprintable()


def test_preserves_non_ascii_names():
    name = "Zoë 叫 10.15\u202fAM می\u200cخواهم.m4a"  # noqa: RUF001
    assert escape_text(name) == name
    assert escape_text("a\x1b[2J\u202e") == r"a\x1b[2J\u202e"
