"""The native entry with a C interface, for the C export and the MAX op."""
