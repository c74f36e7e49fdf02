"""The programs of the manual's pages."""

import re

from tests.support.cluster import ROOT

PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def program_of(page, folder):
    """A file with the page's Python blocks, each of which goes on from those before it."""
    script = folder / "page.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", PAGES[page].read_text(), re.DOTALL)))
    return script
