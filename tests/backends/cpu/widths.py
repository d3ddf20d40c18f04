from anyattn._jit.target import host_target

OTHER_X86 = "avx2" if host_target().name == "avx512" else "avx512"
"""The tiles that the tests on the host's own target leave out."""
