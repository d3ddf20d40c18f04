"""How the number of threads is chosen."""

import os
import sys
from types import SimpleNamespace

import pytest
from processes import linux_only, run_isolated

import anyattn
from anyattn._jit.runtime import threads


@pytest.fixture(autouse=True)
def forget_settings(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    remembered = (threads._from_environment, threads._openmp_threads, threads.usable_cores)
    for function in remembered:
        function.cache_clear()
    yield
    for function in remembered:
        function.cache_clear()


def imitate(monkeypatch, processors, quota=None, torch=None):
    monkeypatch.setattr(threads, "performance_cores", lambda: processors)
    monkeypatch.setattr(threads, "container_quota", lambda: quota)
    if torch:
        monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(get_num_threads=lambda: torch))


@pytest.mark.parametrize(
    ("processors", "quota", "torch", "expected"),
    [
        (16, None, None, 16),
        (16, 4, None, 4),
        (2, 4, None, 2),
        (16, None, 3, 3),
        (16, 4, 8, 4),
        (5000, None, None, threads.MAX_THREADS),
    ],
)
def test_the_default_is_the_lowest_limit(monkeypatch, processors, quota, torch, expected):
    imitate(monkeypatch, processors, quota, torch)
    assert anyattn.get_num_threads() == expected


def test_the_setting_beats_the_environment_which_beats_the_limits(monkeypatch):
    imitate(monkeypatch, 2, torch=1)
    monkeypatch.setenv("ANYATTN_NUM_THREADS", " 5 ")
    anyattn.set_num_threads(7)
    assert anyattn.get_num_threads() == 7
    anyattn.set_num_threads(None)
    assert anyattn.get_num_threads() == 5


@pytest.mark.parametrize(
    ("text", "torch", "expected"),
    [
        ("3", None, 3),
        (" 2,1", None, 2),
        ("99", None, 8),
        ("0", None, 8),
        ("x", None, 8),
        ("1", 4, 4),
    ],
)
def test_omp_num_threads_lowers_the_default(monkeypatch, text, torch, expected):
    imitate(monkeypatch, 8, torch=torch)
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert anyattn.get_num_threads() == expected


def test_an_empty_variable_is_unset(monkeypatch):
    imitate(monkeypatch, 6)
    monkeypatch.setenv("ANYATTN_NUM_THREADS", "")
    assert anyattn.get_num_threads() == 6


@pytest.mark.parametrize("text", ["0", "-1", "1.5", "many", "1025"])
def test_a_bad_variable_is_named(monkeypatch, text):
    monkeypatch.setenv("ANYATTN_NUM_THREADS", text)
    with pytest.raises(anyattn.InputError, match=f"ANYATTN_NUM_THREADS.*{text}"):
        anyattn.get_num_threads()


@pytest.mark.parametrize("number", [0, -1, 1.5, "2", True, 1025])
def test_a_bad_setting_changes_nothing(number):
    anyattn.set_num_threads(3)
    with pytest.raises(anyattn.InputError, match="number of threads"):
        anyattn.set_num_threads(number)
    assert anyattn.get_num_threads() == 3


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, None),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "1000 100000\n"}, 1),
        ({"cpu.max": "1000 0\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
    ],
)
def test_container_quota(tmp_path, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert threads.container_quota(tmp_path) == expected


def pin_a_forked_child():
    anyattn.get_num_threads()
    if os.fork() == 0:
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        os._exit(anyattn.get_num_threads())
    print(os.waitstatus_to_exitcode(os.wait()[1]))


@linux_only
def test_a_forked_child_follows_its_own_affinity():
    assert run_isolated(pin_a_forked_child) == "1"


def test_a_quota_on_an_enclosing_cgroup(tmp_path):
    (tmp_path / "work.slice/job").mkdir(parents=True)
    (tmp_path / "work.slice/cpu.max").write_text("250000 100000\n")
    (tmp_path / "work.slice/job/cpu.max").write_text("max 100000\n")
    (tmp_path / "cgroup").write_text("1:name=other:/\n0::/work.slice/job\n")
    assert threads.container_quota(tmp_path, tmp_path / "cgroup") == 3
