"""What is clamped, cut or dropped. No I/O, no clock and no await."""
