"""Adapters that let other libraries call anyattn. Each imports its library when used."""
