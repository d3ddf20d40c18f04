from recording import records_file  # noqa: F401
