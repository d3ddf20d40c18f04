"""A small typed vector language over llvmlite, and its kernel cache. It knows no attention."""
