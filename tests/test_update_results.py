"""`benchmarks/update_results.py` replaces a section's figures with the output of that section's commands."""

import re
import runpy
import sys

import pytest
from support import ROOT

SCRIPT = ROOT / "benchmarks" / "update_results.py"
PAGE = """# Results

## No figures

```sh
false
```

## Two rooms

The method.

```sh
printf '| Room | Recall |\\n|---|---|\\n| desk | %s |\\n' "$(cat $DATA/recall)"
echo 'took 2 s'
```

<!--figures-->
old table
<!--end-->

The caveat.

### Broken

```sh
echo partial
false | cat
echo done
```

<!--figures-->
old text
<!--end-->
"""


@pytest.fixture
def page(tmp_path):
    (tmp_path / "my data").mkdir()
    (tmp_path / "my data" / "recall").write_text("87.1")
    (tmp_path / "page.md").write_text(PAGE)
    return tmp_path / "page.md"


def run_script(monkeypatch, page, *sections):
    arguments = ["--page", page, page.parent / "my data", page.parent / "work", *sections]
    monkeypatch.setattr(sys, "argv", [str(argument) for argument in (SCRIPT, *arguments)])
    runpy.run_path(str(SCRIPT), run_name="__main__")


def test_only_the_figures_of_the_named_section_are_replaced(monkeypatch, page):
    for _ in range(2):
        run_script(monkeypatch, page, "two-rooms")
    (description,) = re.findall(r"Measured on .+, \d+ cores, at commit \w+.*, on \d{4}-\d\d-\d\d\.", page.read_text())
    expected = f"\n| Room | Recall |\n|---|---|\n| desk | 87.1 |\n\n```text\ntook 2 s\n```\n\n{description}\n\n"
    assert page.read_text() == PAGE.replace("old table\n", expected)


@pytest.mark.parametrize("sections", [["broken", "two-rooms"], ["two-rooms", "misspelt"]])
def test_a_failing_command_or_an_unknown_section_leaves_the_page_unchanged(monkeypatch, page, sections):
    with pytest.raises(SystemExit) as raised:
        run_script(monkeypatch, page, *sections)
    assert raised.value.code
    assert page.read_text() == PAGE


def test_every_region_of_the_results_page_has_a_name_and_commands_whose_scripts_exist():
    text = (ROOT / "docs" / "results.md").read_text()
    sections = runpy.run_path(str(SCRIPT))["find_sections"](text)
    assert len(sections) == text.count("\n<!--figures-->\n") > 0
    assert [path for path in re.findall(r"benchmarks/\S+\.py", text) if not (ROOT / path).exists()] == []
