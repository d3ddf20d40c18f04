"""Score and mask functions as data: traced, bounded and evaluated here, lowered by back ends."""
