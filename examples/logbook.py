"""The task and the tool that both example agents share."""

from typing import Literal

INSTRUCTIONS = "Answer in one short sentence."
TASK = "Read the logbook, page by page. Which port did the ship reach?"


def read_page(page: Literal[1, 2, 3, 4, 5, 6, 7, 8]) -> str:
    """Read one page of the ship's logbook."""
    watches = [f"Day {page}, {hour}:00. Light wind, no land in sight." for hour in range(0, 24, 6)]
    return "\n".join([*watches, "Reached Bergen." if page == 8 else "Turn the page."])
