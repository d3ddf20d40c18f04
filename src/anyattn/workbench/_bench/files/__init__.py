"""CSV files of problems and of results."""
