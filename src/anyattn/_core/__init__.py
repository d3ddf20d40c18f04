"""Errors, element types, arrays, checks of values, and writing files whole."""
