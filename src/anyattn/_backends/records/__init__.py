"""Tuning records: what they hold, where they are kept, and how calls come to use them."""
