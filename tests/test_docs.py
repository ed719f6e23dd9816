"""The code in the README and the manual runs."""

import re
from pathlib import Path

import pytest

from tests.support.frameworks import skip_unless_importable

ROOT = Path(__file__).parents[1]
BLOCK_PATTERN = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    path
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in path.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_blocks_of_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = BLOCK_PATTERN.findall(page.read_text("utf-8"))
    assert blocks
    namespace = {"__name__": "__main__"}
    for block_number, block in enumerate(blocks, 1):
        skip_unless_importable(block)
        exec(compile(block, f"{page.name}, block {block_number}", "exec"), namespace)
