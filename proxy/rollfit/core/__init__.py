"""Rules with no I/O, no clock and no await."""
