"""Run the commands of docs/results.md, and replace each section's figures with their standard output.

    python benchmarks/update_results.py DATA WORK [SECTION ...]

A section's name is the anchor of its heading, such as `other-rooms`. Its `sh` block runs in the repository's root, with
`$DATA` and `$WORK` set. Its figures lie between `<!--figures-->` and `<!--end-->`. The page is written after each
section, so a failing command leaves that section and the later ones unchanged.
"""

import argparse
import itertools
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from edge_rgbd.files import write_atomically
from edge_rgbd.hardware import describe_machine

ROOT = Path(__file__).resolve().parents[1]
WITHIN_SECTION = r"(?:(?!^##+ ).)*?"
SECTION = re.compile(
    rf"^##+ (?P<title>[^\n]+){WITHIN_SECTION}^```sh\n(?P<commands>(?:(?!^```).)*)^```{WITHIN_SECTION}"
    r"^<!--figures-->\n(?P<figures>.*?)^<!--end-->",
    re.MULTILINE | re.DOTALL,
)


def find_sections(text):
    """Return the match of `SECTION` for each section that has commands and figures, by name."""
    return {re.sub(r"[^\w -]", "", match["title"].lower()).replace(" ", "-"): match for match in SECTION.finditer(text)}


def format_output(output):
    """Return `output` as Markdown: its tables as they are, and all other text in code fences."""
    blocks = []
    for is_table, lines in itertools.groupby(output.splitlines(), lambda line: line.startswith("|")):
        if text := "\n".join(line.rstrip() for line in lines).strip("\n"):
            blocks.append(text if is_table else f"```text\n{text}\n```")
    return "\n\n".join(blocks)


def describe_measurement():
    """Return a sentence with the processor, the core count, the commit and the date."""
    commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, text=True).strip()
    if subprocess.check_output(["git", "status", "--porcelain", "src", "benchmarks"], cwd=ROOT):
        commit += " with uncommitted changes"
    machine = describe_machine()
    return f"Measured on {machine['cpu']}, {machine['cores']} cores, at commit {commit}, on {time.strftime('%F')}."


def update_section(page, name, data_directory, work_directory):
    """Run the commands of the section `name`, and replace its figures. Raise `CalledProcessError` if one fails."""
    environment = os.environ | {
        "DATA": str(data_directory.absolute()),
        "WORK": str(work_directory.absolute()),
        # A narrower terminal would fold the cells of the commands' tables.
        "COLUMNS": "200",
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    }
    description = describe_measurement()
    # With an empty IFS, a path that contains spaces stays one word.
    script = "IFS=\n" + find_sections(page.read_text())[name]["commands"]
    output = subprocess.check_output(["bash", "-euxo", "pipefail", "-c", script], cwd=ROOT, env=environment, text=True)
    for variable in ("WORK", "DATA"):
        output = output.replace(environment[variable], f"${variable}")
    # The commands can take hours, during which the page may have been edited.
    text = page.read_text()
    start, end = find_sections(text)[name].span("figures")
    write_atomically(page, f"{text[:start]}\n{format_output(output)}\n\n{description}\n\n{text[end:]}".encode())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the directory that holds the datasets")
    parser.add_argument("work", type=Path, help="the directory for runs and models, which later sections reuse")
    parser.add_argument("sections", nargs="*", help="the sections to measure; by default all, in the page's order")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "results.md", help="the page to update")
    arguments = parser.parse_args()

    names = list(find_sections(arguments.page.read_text()))
    if unknown := [name for name in arguments.sections if name not in names]:
        parser.error(f"no section is named {', '.join(unknown)}; choose from {', '.join(names)}")
    arguments.work.mkdir(parents=True, exist_ok=True)
    for name in arguments.sections or names:
        try:
            update_section(arguments.page, name, arguments.data, arguments.work)
        except subprocess.CalledProcessError as error:
            sys.exit(f"A command of the section {name} exited with {error.returncode}, so its figures are unchanged.")


if __name__ == "__main__":
    main()
