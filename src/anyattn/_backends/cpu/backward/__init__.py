"""The backward kernel: the prefill kernel's walk over blocks, with five products for each tile.

Scores are computed again by the very same steps, so they match the saved peaks to the bit. A task
owns the gradients of its query rows. It adds its share of the others to the shared arrays a tile at
a time, after every earlier task has, so the bits do not depend on the threads.
"""
