"""Self-contained HTML pages. Everything put into a template is escaped."""

import base64
from pathlib import Path
from typing import Any

import jinja2

from noisyderm.io.storage import write_text


def encode_data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def write_page(template: str, path: Path, **context: Any) -> None:
    loader = jinja2.FileSystemLoader(Path(__file__).parent / "templates")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    write_text(path, environment.get_template(template).render(context))
