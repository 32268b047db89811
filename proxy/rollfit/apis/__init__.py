"""Each wire shape, in and out. Everything goes upstream as chat or completions."""
