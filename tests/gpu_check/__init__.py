"""`make gpu-check`: what to run on a machine with a GPU, in stages."""
