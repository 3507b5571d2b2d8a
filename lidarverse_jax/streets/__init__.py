"""Procedural streets: an endless, seeded world that is built and scanned on the device."""
