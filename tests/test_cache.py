import os

import numpy as np
import pytest

import tflrun
from tflrun.atomic import DRAFT_SUFFIX
from tflrun.cache import DiskCache


@pytest.fixture
def entry(tmp_path, monkeypatch):
    monkeypatch.setenv("TFLRUN_CACHE_DIR", str(tmp_path))
    DiskCache("kind").put("key", b"code")
    return tmp_path / "kind" / "key.code"


@pytest.fixture
def small_cache(monkeypatch):
    monkeypatch.setattr("tflrun.cache._room", {})
    tflrun.set_limits(cache_bytes=1000)
    yield
    tflrun.set_limits(cache_bytes=None)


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


def test_a_process_that_keeps_adding_stays_within_the_bound(entry, small_cache):
    cache, folder = DiskCache("small"), entry.parents[1] / "small"
    folder.mkdir()
    entry.unlink()
    (folder / "notes.txt").write_bytes(bytes(2000))
    for key in range(40):
        cache.put(str(key), bytes(100))
        os.utime(folder / f"{key}.code", (key, key))
        assert sum(path.stat().st_size for path in folder.glob("*.code")) <= 1000
    assert [key for key in range(40) if cache.get(str(key))] == [*range(33, 40)]
    assert (folder / "notes.txt").exists()


def test_trimming_takes_an_abandoned_draft_but_not_one_being_written(
    tmp_path, monkeypatch, small_cache
):
    monkeypatch.setenv("TFLRUN_CACHE_DIR", str(tmp_path))
    (tmp_path / "drafts").mkdir()
    fresh, abandoned = (tmp_path / "drafts" / f".{name}{DRAFT_SUFFIX}" for name in "ab")
    for draft in (fresh, abandoned):
        draft.write_bytes(bytes(5000))
    os.utime(abandoned, (0, 0))
    DiskCache("drafts").put("key", b"content")
    assert (fresh.exists(), abandoned.exists()) == (True, False)


def test_the_limit_covers_every_kind_together(entry, small_cache):
    for number in range(30):
        DiskCache(f"kind{number % 3}").put(str(number), bytes(100))
    assert 500 < sum(path.stat().st_size for path in entry.parents[1].rglob("*.code")) <= 1000


def swap(content, first, second, size):
    a, b = slice(first, first + size), slice(second, second + size)
    content[a], content[b] = content[b], content[a]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content.pop(),
        lambda content: content.__setitem__(600_000, content[600_000] ^ 1),
        lambda content: content.__setitem__(-1, content[-1] ^ 1),
        lambda content: swap(content, 32, 40, 8),
        lambda content: swap(content, 32, 32 + 4096, 4096),
    ],
    ids=["truncated", "a bit", "the last bit", "swapped words", "swapped pages"],
)
def test_a_damaged_array_is_a_miss(entry, damage, rng):
    array = rng.integers(0, 256, (1 << 20) + 128, np.uint8)
    cache, into = DiskCache("kind"), np.empty_like(array)
    cache.put_array("key", array)
    assert cache.get_array("key", into)
    np.testing.assert_array_equal(into, array)
    damage(content := bytearray(entry.read_bytes()))
    entry.write_bytes(content)
    assert not cache.get_array("key", into)
