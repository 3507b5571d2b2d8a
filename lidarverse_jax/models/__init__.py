"""The networks: Linen modules with no I/O and no devices."""
