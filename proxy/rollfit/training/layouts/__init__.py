"""Shapes for samples that several trainers share. A layout moves rows and decides no loss."""
