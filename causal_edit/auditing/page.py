"""A report as one HTML page, for a reader who does not know machine learning."""

from typing import Any

from jinja2 import Environment, PackageLoader

from causal_edit.auditing.figures import report_figures
from causal_edit.auditing.results import Audited
from causal_edit.patches.card import GENERAL_LIMIT, number

_LONGEST_SHOWN = 600  # characters of a text; the table of cases has them whole


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN].rstrip()} [...]"


def as_html(report: Audited, **tables: Any) -> str:
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True)
    environment.filters |= {"number": number, "shortened": _shortened}
    page = environment.get_template("page.html")
    return page.render(
        report=report, results=report.results, figures=report_figures(report), limit=GENERAL_LIMIT, **tables
    )
