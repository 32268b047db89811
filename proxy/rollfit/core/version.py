"""Which vLLM is upstream."""

import re


def lacks_token_ids(version: str | None) -> bool:
    """Before 0.10.2, `return_token_ids` is ignored. A source build calls itself 0.1 and is new."""
    numbers = tuple(map(int, re.findall(r"\d{1,6}", version or "")[:3]))
    return (0, 2) <= numbers < (0, 10, 2)
