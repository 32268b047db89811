"""Agent Lightning 0.2 and 0.3. Only `adapter` imports it."""
