import os

import pytest

from tflrun.atomic import DRAFT_SUFFIX
from tflrun.cache import DiskCache


@pytest.fixture
def entry(tmp_path, monkeypatch):
    monkeypatch.setenv("TFLRUN_CACHE_DIR", str(tmp_path))
    DiskCache("kind").put("key", b"code")
    return tmp_path / "kind" / "key.code"


def test_an_entry_comes_back_and_is_private(entry):
    assert DiskCache("kind").get("key") == b"code"
    assert DiskCache("kind").get("other") is None
    assert [path.stat().st_mode & 0o777 for path in (entry.parent, entry)] == [0o700, 0o600]


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b[:-1] + b"!", lambda b: b""])
def test_a_damaged_entry_is_a_miss(entry, damage):
    entry.write_bytes(damage(entry.read_bytes()))
    assert DiskCache("kind").get("key") is None


def test_an_entry_under_another_key_or_writable_by_others_is_a_miss(entry):
    os.link(entry, entry.with_stem("moved"))
    assert DiskCache("kind").get("moved") is None
    entry.chmod(0o666)
    assert DiskCache("kind").get("key") is None


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_an_entry_of_another_user_is_a_miss(entry):
    os.chown(entry, 1, 1)
    assert DiskCache("kind").get("key") is None


@pytest.mark.parametrize("make", [os.symlink, lambda _, path: os.mkfifo(path)])
def test_a_link_or_a_pipe_is_a_miss_and_is_replaced(entry, make):
    make(entry.rename(entry.with_stem("elsewhere")), entry)
    assert DiskCache("kind").get("key") is None
    DiskCache("kind").put("key", b"new")
    assert DiskCache("kind").get("key") == b"new"


def test_a_process_that_keeps_adding_stays_within_the_bound(entry):
    cache, folder = DiskCache("small", most_bytes=1000), entry.parents[1] / "small"
    folder.mkdir()
    (folder / "notes.txt").write_bytes(bytes(2000))
    for key in range(40):
        cache.put(str(key), bytes(100))
        os.utime(folder / f"{key}.code", (key, key))
        assert sum(path.stat().st_size for path in folder.glob("*.code")) <= 1000
    assert [key for key in range(40) if cache.get(str(key))] == [*range(33, 40)]
    assert (folder / "notes.txt").exists()


def test_trimming_takes_an_abandoned_draft_but_not_one_being_written(tmp_path, monkeypatch):
    monkeypatch.setenv("TFLRUN_CACHE_DIR", str(tmp_path))
    (tmp_path / "drafts").mkdir()
    fresh, abandoned = (tmp_path / "drafts" / f".{name}{DRAFT_SUFFIX}" for name in "ab")
    for draft in (fresh, abandoned):
        draft.write_bytes(bytes(5000))
    os.utime(abandoned, (0, 0))
    DiskCache("drafts", most_bytes=1000).put("key", b"content")
    assert (fresh.exists(), abandoned.exists()) == (True, False)
