"""Scans at other poses from observed ones, with no network, and their fusion with a model's."""
