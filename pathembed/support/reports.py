"""Self-contained HTML pages. Templates escape every value, and a page can load nothing."""

import base64
from pathlib import Path

import jinja2

from pathembed.support.files import write_file
from pathembed.support.text import percent, with_flags


def data_uri(content: bytes, media_type: str = "image/jpeg") -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def write_page(path: Path, package: str, template: str, **values: object) -> None:
    write_file(path, render(package, template, **values))


def render(package: str, template: str, **values: object) -> str:
    """Render `templates/<template>` of `package`, which may extend the shared `page.html`."""
    loaders = [jinja2.PackageLoader(package), jinja2.PackageLoader(__package__)]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        finalize=with_flags,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"data_uri": data_uri, "percent": percent}
    return environment.get_template(template).render(values)
