"""One call from start to finish: parse, count, fit, send, capture, record, reply."""
