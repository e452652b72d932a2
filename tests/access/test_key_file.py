import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.access.helpers import chat
from tests.gateway.scripted import Http
from tests.guard.test_access import serving, site
from tokenport import Client
from tokenport._access.key_file import KeyFile
from tokenport._keys import Key, check_key, digest

RELEASED = Path(__file__).with_name("released")  # files of the last release


def test_a_line_may_name_and_limit_its_key():
    text = 'plain\n "sk-a" \tname=a models="m,my lora" max-requests=2 tokens_per_minute=9\r\nsk-b name=a\n'
    assert list(KeyFile("keys", text).keys.values()) == [
        Key(digest("plain")),
        Key(digest("sk-a"), "a", ("m", "my lora"), 2, 9),
        Key(digest("sk-b"), "a"),
    ]


@settings(derandomize=True, deadline=None)
@given(st.text(st.characters(min_codepoint=33, max_codepoint=126)))
def test_a_lone_key_may_have_any_signs(signs):
    assert KeyFile("keys", f"k{signs}").secrets == [check_key(f"k{signs}")]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("team sesame", "only these"),
        ("name=team sesame", "key comes first"),
        ("name=team", "key comes first"),
        ("sesame name=a name=b", "once each"),
        ("sesame name=a max-request=1", "only these"),
        ("sesame name=", "A name has"),
        ("sesame name='a b'", "A name has"),
        ("sesame name='a", "No closing quotation"),
        ("sesame name=sesame", "a name is also a key"),
        ("sesame models=a,", "commas between"),
        ("sesame max-requests=1", "needs a name="),
        ("sesame name=a tokens-per-minute=0", "above 0"),
        ("sesame name=a\nsesame", "line 2. An earlier line"),
    ],
)
def test_a_wrong_line_is_explained_without_its_words(text, words):
    with pytest.raises(ValueError, match=words) as caught:
        KeyFile("keys", text)
    assert "sesame" not in str(caught.value)


@pytest.mark.parametrize("ending", ["\n", ""])
def test_no_cut_of_a_rewritten_file_makes_a_key_shorter_or_freer(tmp_path, ending):
    whole = "sk-first name=a max-requests=20\nsk-other name=b models=m" + ending
    (file := tmp_path / "keys").write_text(whole)
    good = KeyFile(str(file)).keys
    for length in range(len(whole)):
        keys = KeyFile(str(file), whole)
        file.write_text(whole[:length])
        try:
            keys.reload()
        except ValueError:
            assert keys.keys == good
        assert keys.keys.items() <= good.items()
    file.write_text(f"{whole}\nsk-added")  # as some editors save it
    keys.reload()
    assert "sk-added" in keys.secrets


@pytest.mark.parametrize(
    ("old", "new", "is_taken"),
    [
        ("a" * 40, "b", False),
        ("a" * 40, "b" * 16, True),
        ("old-key", "new", True),
        ("key10\nkey1", "key10\nkey2\nkey1", True),
    ],
)
def test_a_file_that_never_ends_its_last_line_may_change_but_not_to_a_stump(tmp_path, old, new, is_taken):
    (file := tmp_path / "keys").write_text(new)
    keys = KeyFile(str(file), old)
    with suppress(ValueError):
        keys.reload()
    assert keys.secrets == (new if is_taken else old).split()


def test_a_key_file_and_a_request_log_of_the_last_release_still_open(stack, tmp_path):
    log = Path(shutil.copy(RELEASED / "requests.jsonl", tmp_path))
    old = [json.loads(line) for line in log.read_text().splitlines()]
    with serving(stack, site(port=0, api_key_file=str(RELEASED / "keys.txt"), request_log=str(log))) as (_, rpc, http):
        keys = ["sk-first", "c2Vjb25kIGtleQ==", "odd,'key\"=name=x", "other"]
        assert [chat(Http(f"http://{http}"), key).status for key in keys] == [200, 200, 200, 401]
        with Client(str(rpc), api_key=keys[1]) as client:
            assert client.generate("a").text
    # The server may have rotated it, since a copy can be older than today.
    lines = [json.loads(line) for file in sorted(tmp_path.iterdir())[::-1] for line in file.read_text().splitlines()]
    assert (lines[: len(old)], len(lines)) == (old, len(old) + 4)
    assert lines[-1].keys() == old[0].keys()


@pytest.mark.skipif(os.name == "nt", reason="has no /dev/fd")
def test_a_pipe_that_can_be_read_only_once_guards_both_ports(stack):
    out, into = os.pipe()
    os.write(into, b"sesame name=a models=other\n")
    os.close(into)
    with serving(stack, site(port=0, api_key_file=f"/dev/fd/{out}")) as (_, _, http):
        assert [chat(Http(f"http://{http}"), key, model="m").status for key in ("sesame", "no")] == [403, 401]
    os.close(out)
