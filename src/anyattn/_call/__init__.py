"""A call, whatever its framework: parsing, validation, inference and training."""
