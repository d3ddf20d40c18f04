"""A first call on two threads, on a system that lacks something."""

from processes import posix_only, run_isolated, run_script
from support import assert_matches_reference, random_qkv

import anyattn


def attend_with_no_room_for_a_kernel():
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    anyattn.set_num_threads(2)
    assert_matches_reference(*random_qkv(1, 20_000))


@posix_only
def test_a_full_disk_for_the_cache(tmp_path):
    run_isolated(attend_with_no_room_for_a_kernel, ANYATTN_CACHE_DIR=tmp_path)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


WITHOUT_LINUX = """
import os, sys
import llvmlite.binding, numpy.random

def hide_linux_files(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc", "/sys")):
        raise FileNotFoundError(arguments[0])

sys.addaudithook(hide_linux_files)
for name in ("sched_getaffinity", "register_at_fork", "geteuid", "RTLD_NOLOAD", "O_NONBLOCK"):
    vars(os).pop(name, None)

import anyattn

assert anyattn.get_num_threads() >= 1
anyattn.set_num_threads(2)
k = numpy.ones((20_000, 8), "float32")
print(anyattn.explain(k[:1], k, k).threads, round(anyattn.attention(k[:1], k, k).sum()))
"""


def test_no_call_or_file_is_needed_that_only_linux_has():
    assert run_script(WITHOUT_LINUX) == "2 8"
