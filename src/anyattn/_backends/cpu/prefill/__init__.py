"""The kernel for many query rows, bound by arithmetic.

Queries lie along the vector lanes, in strips a few vectors wide. Scores and outputs are held
transposed, so both products broadcast single elements of K or V, and softmax needs no horizontal
reduction. A row's bits depend on `block_kv` but not on the rows beside it, so tasks can be cut to
suit the threads.
"""
