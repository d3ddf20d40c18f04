"""Searches for tiles that beat the planner's, and manages the records of them."""
