"""The kernel for a few query rows over a long cache, bound by memory.

The head size lies along the vector lanes, and K and V are read in place, once for a whole group of
heads. Keys are split among threads at fixed positions and the parts are merged in order, so the
bits do not depend on the number of threads.
"""
