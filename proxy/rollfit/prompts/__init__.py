"""Render and count prompts in this process. What an engine does its own way is in its folder."""
