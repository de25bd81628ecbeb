"""docs/errors.md is searched for the words of an error, so they must be the product's own."""

import re

from brokers import ROOT

SUFFIXES = {".c", ".h", ".py"}
ROW = re.compile(r"^\| ((?:`[^`]+`(?:, )?)+) \|", re.M)


def product_text():
    """The sources, with adjacent string literals joined."""
    files = (
        file for folder in ("broker", "client", "common") for file in (ROOT / folder).rglob("*")
    )
    text = "\n".join(file.read_text() for file in files if file.suffix in SUFFIXES)
    return re.sub(r'"\s+f?"', "", text)


def test_each_quoted_error_is_one_that_the_product_gives():
    page = (ROOT / "docs/errors.md").read_text()
    cells = ROW.findall(page[page.index("\n## ") :])
    quotes = [quote for cell in cells for quote in re.findall(r"`([^`]+)`", cell)]
    assert len(quotes) > 200
    text = product_text()
    assert [q for q in quotes if not all(piece in text for piece in q.split(" … "))] == []
