"""Write docs/commands.md from the commands' help texts, and docs/api.md from the docstrings.

    python docs/generate_reference.py

A test fails if either page is out of date.
"""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import griffe
import typer

from edge_rgbd.cli import app

DOCS = Path(__file__).parent
_NOTICE = "`python docs/generate_reference.py` writes this page from the source, so make any change there."

# The commands, in the order in which they are usually needed. A test checks that none is missing.
COMMANDS = {
    "Trying it": ["demo", "simulate", "doctor"],
    "Getting data": ["collect", "record"],
    "Making a model": ["train", "calibrate", "export", "teach"],
    "Testing a model": ["score", "evaluate", "parity", "bench", "check", "cka"],
    "Using a model": ["build", "run", "predict"],
}
# The names of the Python API, as paths below `edge_rgbd`. A test checks that they include `edge_rgbd.__all__`.
API = {
    "Recognising objects": """
        Recognizer Recognizer.detect Recognizer.search Recognizer.search_with_evidence Recognizer.classify
        Recognizer.prepare Recognizer.predict Recognizer.run Recognizer.close
        Prediction Detection vision.crops.Box Search Tracker Tracker.update Tracker.reset
    """,
    "Frames and cameras": """
        Frame Frame.stamp Camera Camera.from_file Camera.to_yaml open_source sources.settings.Settings
        sources.feed.Source sources.feed.Source.dropped sources.feed.Source.close
        sources.events.Stall sources.events.BadFrame
    """,
    "Errors": "InputError errors.UnavailableError errors.GateError",
    "Commands that need no PyTorch": """
        data.synthetic_recording.simulate robot.collecting.collect.collect robot.teaching.teach.teach
        robot.scoring.score.score robot.checking.check.check
    """,
    "With PyTorch": """
        training.train.train training.calibrate.calibrate export.pipeline.export export.recipe.Recipe
        export.recipe.Recipe.from_file evaluation.evaluate.evaluate evaluation.cka.cka
        load_run models.network.Network models.network.Network.forward
    """,
}
_API_INTRODUCTION = """\
A robot's program needs only the first three groups below, which never import PyTorch. [On the robot](robot.md) has an
example. A function that has the name of [a command](commands.md) returns what that command prints with `--json`.

A *frame* is a camera's colour and depth images, and a *crop* is one object's part of a frame. *Normals* are a crop's
depth, drawn as an image of the directions that its surface faces. The [glossary](glossary.md) defines the other terms.
`[H, W, 3]` is an array's shape, and the type `Metres` is a tuple of x, y and z."""
_SECTION_TITLES = {"parameters": "Argument", "attributes": "Attribute", "raises": "Raises"}
_VALUE_NAMES = {Path: "PATH", int: "N", float: "NUMBER"}
_MAX_SIGNATURE_WIDTH = 100


def pages() -> dict[Path, str]:
    """Return the text of each generated page."""
    blocks = {"commands.md": _commands_page(), "api.md": _api_page()}
    return {DOCS / name: "\n\n".join(page) + "\n" for name, page in blocks.items()}


def _commands_page() -> Iterator[str]:
    program: Any = typer.main.get_command(app)
    yield from ("# Commands", _with_code_spans(program.help))
    yield f"`edge-rgbd COMMAND --help` prints the same texts. {_NOTICE}"
    rows = [
        ["" if row else group, f"[`{name}`](#{name})", program.commands[name].help.partition("\n")[0]]
        for group, names in COMMANDS.items()
        for row, name in enumerate(names)
    ]
    yield _table(["Step", "Command", "What it does"], rows)
    for name in (name for names in COMMANDS.values() for name in names):
        command = program.commands[name]
        parameters = inspect.signature(command.callback).parameters
        spelled = [(_spelling(x, get_args(parameters[x.name].annotation)[0]), x) for x in command.params]
        usage = " ".join(text if x.required else f"[{text}]" for text, x in spelled if x.required or _is_argument(x))
        yield from (f"## {name}", f"`edge-rgbd {name} {usage} [OPTIONS]`".replace("  ", " "))
        yield _with_code_spans(command.help)
        rows = [[f"`{text}`", _with_code_spans(x.help) + _default(x)] for text, x in spelled]
        yield _table(["Argument or option", "Meaning"], rows)


def _is_argument(parameter: Any) -> bool:
    return parameter.param_type_name == "argument"


def _spelling(parameter: Any, hint: Any) -> str:
    """Return how an argument or an option is typed, such as `--find table|nearest|roi`."""
    if _is_argument(parameter):
        return parameter.metavar
    names = " / ".join([*parameter.opts, *parameter.secondary_opts])
    return names if parameter.is_flag else f"{names} {parameter.metavar or _value_name(hint)}"


def _value_name(hint: Any) -> str:
    if get_origin(hint) is Literal:
        return "|".join(get_args(hint))
    return _value_name(get_args(hint)[0]) if get_args(hint) else _VALUE_NAMES.get(hint, "TEXT")


def _default(parameter: Any) -> str:
    value = parameter.default
    if parameter.required or value is None:
        return ""
    if parameter.secondary_opts:
        value = (parameter.opts if value else parameter.secondary_opts)[0]
    return "" if value is False else f" The default is `{value}`."


def _with_code_spans(text: str) -> str:
    """Mark the options and file names in a help text as code, which a terminal has no need for."""
    word = r"--[a-z][\w-]*|[\w/-]+\.(?:png|json|html|onnx|npz|csv|yaml|toml|safetensors)\b"
    return re.sub(rf"`[^`]*`|({word})", lambda found: f"`{found[1]}`" if found[1] else found[0], text.strip())


def _api_page() -> Iterator[str]:
    package = griffe.load("edge_rgbd", search_paths=[DOCS.parent / "src"], docstring_parser="google")
    yield from ("# The Python API", _API_INTRODUCTION, _NOTICE)
    groups = {group: {path: package[path] for path in paths.split()} for group, paths in API.items()}
    rows = [
        [group, ", ".join(f"[`{x.name}`](#{x.name.lower()})" for x in items.values() if not x.parent.is_class)]
        for group, items in groups.items()
    ]
    yield _table(["Group", "Names"], rows)
    for group, items in groups.items():
        yield f"## {group}"
        for path, item in items.items():
            if item.parent.is_class:
                yield f"#### {item.parent.name}.{item.name}"
                code = _signature(item)
            else:
                yield f"### {item.name}"
                code = f"from {f'edge_rgbd.{path}'.rpartition('.')[0]} import {item.name}\n\n{_signature(item)}"
            yield f"```python\n{code.strip()}\n```"
            yield from _sections(item.docstring.value)


def _sections(docstring: str) -> Iterator[str]:
    """Yield a docstring's text as it is, and its arguments, attributes and errors as tables."""
    # Under `Returns`, griffe would take any words before a colon for a type. It leaves other sections' text alone.
    for section in griffe.Docstring(docstring.replace("Returns:\n", "Result:\n")).parse("google", warnings=False):
        if (kind := section.kind.value) == "text":
            yield section.value
        elif kind == "admonition":
            yield f"**{section.title.replace('Result', 'Returns')}:** {' '.join(section.value.description.split())}"
        else:
            rows = [[f"`{x.annotation if kind == 'raises' else x.name}`", x.description] for x in section.value]
            yield _table([_SECTION_TITLES[kind], "When" if kind == "raises" else "Meaning"], rows)


def _signature(item: Any) -> str:
    if item.is_attribute:
        return f"{item.name}: {item.annotation}"
    parts = []
    for x in (x for x in item.parameters if x.name not in ("self", "cls")):
        if x.kind is griffe.ParameterKind.keyword_only and "*" not in parts:
            parts.append("*")
        if x.kind is griffe.ParameterKind.var_keyword:
            parts.append(f"**{x.name}")
        else:
            parts.append(f"{x.name}: {x.annotation}" + ("" if x.default is None else f" = {x.default}"))
    if item.is_class and not parts:
        return "" if item.bases else f"{item.name}()"
    returns = "" if item.is_class else f" -> {item.returns}"
    if len(line := f"{item.name}({', '.join(parts)}){returns}") <= _MAX_SIGNATURE_WIDTH:
        return line
    return f"{item.name}(\n" + "".join(f"    {part},\n" for part in parts) + f"){returns}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(" ".join(x.split()).replace("|", "\\|") for x in row) + " |" for row in lines)


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
