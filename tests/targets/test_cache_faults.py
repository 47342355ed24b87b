"""Whatever happens to the kernel cache, the step is right, and nobody else's code is loaded."""

import contextlib
import os
import platform
import resource
import shutil
import tempfile
import time
import warnings
from pathlib import Path

import pytest
import torch

from tests.support.processes import Process, compiler_wrapper, in_new_process, wait_until
from tests.support.twins import Twins, parameters

ONE_KIND, TWO_KINDS = [torch.float32], [torch.float32, torch.float64]
COMPILED = ([], ["cpu"])
ANOTHER_USER = os.geteuid() + 1


def train(dtypes=ONE_KIND, size=1 << 18):
    """The warnings and targets of steps that matched torch's. Large tensors spare us building the scan."""
    tempfile.tempdir = None  # Read TMPDIR again.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        params = [param for dtype in dtypes for param in parameters([(size,)], dtype)]
        twins = Twins(params=params, target="auto", strict=False).step(3).check()
    return [str(warning.message) for warning in caught], [bucket.target for bucket in twins.report.buckets]


def entries(cache):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in cache.glob("*.so")}


def leftovers(folder):
    return [path for path in folder.iterdir() if path.suffix not in (".so", ".cpp")]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("COMPILED_OPTIM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def temp(tmp_path):
    (tmp_path / "temp").mkdir()
    return tmp_path / "temp"


@pytest.fixture(scope="module")
def first_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first") / "cache"
    assert in_new_process(train, COMPILED_OPTIM_CACHE_DIR=folder) == COMPILED
    return folder


@pytest.fixture
def entry(first_cache, cache):
    """The one library in a cache that `train` has filled."""
    (library,) = shutil.copytree(first_cache, cache).glob("*.so")
    return library


def test_eight_processes_start_on_one_empty_cache(cache, tmp_path, temp):
    # No compiler starts until all eight have found the cache empty.
    meet = f'touch "{temp}/$$"; until [ "$(ls "{temp}" | wc -l)" -ge 8 ]; do sleep 0.1; done'
    compiler = compiler_wrapper(tmp_path / "cxx", meet)
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(Process(train, CXX=compiler)) for _ in range(8)]
        assert [process.result() for process in processes] == [COMPILED] * 8
    assert len(entries(cache)) == 1 and leftovers(cache) == []


@pytest.mark.parametrize("cache_is_usable", [True, False], ids=["in the cache", "in a temporary folder"])
def test_a_process_killed_while_compiling(cache_is_usable, cache, tmp_path, temp):
    if not cache_is_usable:
        cache.touch()
    half_way = f"""while [ "$1" != -o ]; do shift; done; echo half > "$2"; mktemp
        touch "{tmp_path}/stuck"; sleep 600"""
    with Process(train, CXX=compiler_wrapper(tmp_path / "cxx", half_way), TMPDIR=temp):
        wait_until((tmp_path / "stuck").exists)
    place = cache if cache_is_usable else temp
    (abandoned,) = leftovers(place)
    yesterday = time.time() - 86_400
    in_use, unrelated = shutil.copytree(abandoned, f"{abandoned}2"), place / "unrelated"
    unrelated.mkdir()
    for folder in (abandoned, unrelated):
        os.utime(folder, (yesterday, yesterday))

    messages, targets = in_new_process(train, TMPDIR=temp)
    assert (len(messages), targets) == (0 if cache_is_usable else 1, ["cpu"])
    assert {*leftovers(place), *leftovers(temp)} == {Path(in_use), unrelated}


def test_entries_are_reused(entry, cache, tmp_path):
    before = entries(cache)
    assert in_new_process(train, CXX=compiler_wrapper(tmp_path / "cxx", "exit 1")) == COMPILED
    assert entries(cache) == before


DAMAGE = {
    "truncated": lambda code: code[: len(code) // 2],
    "empty": lambda code: b"",
    "a block lost": lambda code: code[:4096] + bytes(4096) + code[8192:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_built_again(damage, entry):
    whole = entry.read_bytes()
    entry.write_bytes(DAMAGE[damage](whole))
    assert in_new_process(train) == COMPILED
    assert entry.read_bytes() == whole


def test_an_entry_under_another_kernels_name_is_built_again(entry, cache):
    in_new_process(train, [torch.float64])
    (other,) = set(cache.glob("*.so")) - {entry}
    other.replace(entry)
    assert in_new_process(train) == COMPILED


def train_as_another_version():
    from compiled_optim.targets.cpu import target as cpu

    source = cpu.Printer.source
    cpu.Printer.source = lambda self: source(self) + "// As another release prints it.\n"
    return train()


@pytest.mark.parametrize(
    ("function", "flags"),
    [
        (train, "-march=x86-64" if platform.machine() == "x86_64" else "-mcpu=generic"),
        (train, "-U__GNUC_PATCHLEVEL__ -D__GNUC_PATCHLEVEL__=99"),
        (train_as_another_version, ""),
    ],
    ids=["CPU", "compiler", "library version"],
)
def test_a_cache_from_another(function, flags, entry, cache, tmp_path):
    theirs = entries(cache)
    assert in_new_process(function, CXX=compiler_wrapper(tmp_path / "cxx", flags=flags)) == COMPILED
    assert theirs.items() < entries(cache).items()


def test_an_entry_that_needs_a_missing_system_library_is_built_again(cache, tmp_path):
    library = tmp_path / "libtheirs.so"
    make_library = f'{os.environ.get("CXX") or "c++"} -shared -x c++ /dev/null -o "{library}"'
    linking = f'{make_library}; set -- "$@" -Wl,--no-as-needed "{library}"'
    assert in_new_process(train, CXX=compiler_wrapper(tmp_path / "cxx", linking)) == COMPILED
    library.unlink()
    (entry,) = cache.glob("*.so")
    assert library.name.encode() in entry.read_bytes()
    assert in_new_process(train) == COMPILED
    assert library.name.encode() not in entry.read_bytes()


def test_a_cache_that_cannot_be_made(cache, temp):
    cache.touch()
    (message,), targets = in_new_process(train, TWO_KINDS, TMPDIR=temp)
    assert "COMPILED_OPTIM_CACHE_DIR" in message and str(cache) in message
    assert targets == ["cpu", "cpu"] and list(temp.iterdir()) == []


def full_disk(tmp_path, folder):
    """A compiler whose output or temporary files, if in `folder`, meet a full disk."""
    script = f"""for word; do [ "$last" = -o ] && output=$word; last=$word; done
        for place in "$(dirname "$output")" "$TMPDIR"; do
            case "$(cd "$place" && pwd -P)" in "{folder}"*)
                echo "ld: cannot write cc$$.o: No space left on device" >&2; exit 1;;
            esac
        done"""
    return compiler_wrapper(tmp_path / "cxx", script)


def test_a_full_cache_compiles_in_a_temporary_folder(cache, tmp_path, temp):
    (message,), targets = in_new_process(train, TWO_KINDS, CXX=full_disk(tmp_path, cache), TMPDIR=temp)
    assert "No space left" in message and targets == ["cpu", "cpu"]
    assert [*cache.iterdir(), *temp.iterdir()] == []


def test_a_full_temporary_folder_does_not_matter(cache, tmp_path, temp):
    assert in_new_process(train, CXX=full_disk(tmp_path, temp), TMPDIR=temp) == COMPILED


def train_with_files_limited_to(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    return train(TWO_KINDS, size=5)


@pytest.mark.parametrize("room", [0, 12_000], ids=["no room at all", "room for the source"])
def test_with_both_full_the_step_runs_eagerly(room, cache, temp):
    (message,), targets = in_new_process(train_with_files_limited_to, room, TMPDIR=temp)
    assert "running eagerly: neither the kernel cache" in message and targets == ["eager", "eager"]
    assert [*cache.iterdir(), *temp.iterdir()] == []


def train_without_a_umask():
    os.umask(0)
    return train(size=5)


def test_an_awkward_path_holds_a_private_cache(tmp_path):
    home = tmp_path / "küche 厨房 $(x) 'y' [z]"
    home.mkdir()
    cache, compiler = home / "cache", compiler_wrapper(home / "c x x")
    result = in_new_process(train_without_a_umask, COMPILED_OPTIM_CACHE_DIR=cache, CXX=compiler, TMPDIR=home)
    assert result == COMPILED and entries(cache)
    assert [path for path in (cache, *cache.iterdir()) if path.stat().st_mode & 0o077] == []


def train_and_list_loaded(folder):
    result = train()
    lines = Path("/proc/self/maps").read_text().splitlines()
    return result, {Path(line[line.index("/") :]) for line in lines if str(folder) in line}


def give_away(path):
    if os.geteuid():
        pytest.skip("only root can make a file that belongs to another user")
    os.chown(path, ANOTHER_USER, -1)


EXPOSURES = {
    "group can write": lambda path: path.chmod(0o770),
    "all can write": lambda path: path.chmod(0o1707),
    "another user's": give_away,
}


@pytest.mark.parametrize("exposure", EXPOSURES)
def test_a_shared_cache_gets_a_folder_for_this_user(exposure, entry, cache):
    EXPOSURES[exposure](cache)
    mode, own = cache.stat().st_mode, cache / f"user-{os.geteuid()}"
    assert in_new_process(train_and_list_loaded, cache) == (COMPILED, {own / entry.name})
    assert (cache.stat().st_mode, own.stat().st_mode & 0o077) == (mode, 0)


@pytest.mark.parametrize("exposure", ["all can write", "another user's"])
def test_this_users_folder_is_refused_unless_private(exposure, entry, cache):
    own = cache / f"user-{os.geteuid()}"
    own.mkdir()
    shutil.copy(entry, own)
    cache.chmod(0o777)
    EXPOSURES[exposure](own)
    ((message,), targets), loaded = in_new_process(train_and_list_loaded, cache)
    assert "others can write" in message and (targets, loaded) == (["cpu"], set())


@pytest.mark.parametrize("exposure", ["group can write", "another user's"])
def test_an_entry_that_others_could_have_written_is_built_again(exposure, entry):
    EXPOSURES[exposure](entry)
    before = entry.stat().st_ino
    assert in_new_process(train) == COMPILED
    status = entry.stat()
    assert status.st_ino != before and (status.st_uid, status.st_mode & 0o077) == (os.geteuid(), 0)


def test_a_cache_swapped_after_it_was_checked_is_not_used(cache, tmp_path):
    moved = tmp_path / "moved"
    compiler = compiler_wrapper(tmp_path / "cxx", f'mv "{cache}" "{moved}"; mkdir -m 777 "{cache}"')
    result, (library,) = in_new_process(train_and_list_loaded, tmp_path, CXX=compiler)
    assert (result, library.parent, list(cache.iterdir())) == (COMPILED, moved, [])
