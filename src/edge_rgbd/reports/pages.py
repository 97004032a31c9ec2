"""Render self-contained HTML reports. All values are escaped, so class names and paths cannot inject markup."""

import re
from pathlib import Path

import jinja2

from edge_rgbd.console import format_list
from edge_rgbd.rejection.outcomes import TITLES
from edge_rgbd.reports.terms import Glossary

# The shared templates are in `templates/`. A page's own template lies beside its command.
_loader = jinja2.FileSystemLoader([Path(__file__).with_name("templates"), Path(__file__).parents[1]])
_environment = jinja2.Environment(loader=_loader, autoescape=True, undefined=jinja2.StrictUndefined)
_environment.filters["percent"] = "{:.1%}".format
_environment.filters["number"] = "{:.3g}".format
_environment.filters["listed"] = format_list
# Every second part of the result is a command or an option that stood between backticks.
_environment.filters["split_at_code"] = re.compile(r"`([a-z-][\w .-]*)`").split
_environment.globals["titles"] = TITLES
# A page whose model has the patch guard sets this, and then also says what that guard does not promise.
_environment.globals["patch_side"] = None


def render_page(template: str, **values: object) -> str:
    """Render a template, given by its name in `templates/` or by its path in the package, with `values`."""
    return _environment.get_template(template).render(values, glossary=Glossary())
