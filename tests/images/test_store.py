"""What the store keeps of an agent's screenshots, on real vLLM."""

from benchmarks import screenshots


def test_the_store_of_40_screenshots_is_little_more_than_their_files(vision, tmp_path):
    """As in the benchmark, but this server takes six images, so the older ones are cut."""
    files = [screenshots.screenshot(number) for number in range(screenshots.TURNS)]
    size = screenshots.store_size(vision.url, tmp_path / "s.db", files, "--store-text")
    assert 1 < size / sum(map(len, files)) <= 1.2
