"""What the Responses and Messages APIs both need in order to travel as chat completions."""
