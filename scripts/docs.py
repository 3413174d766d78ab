"""Builds the site in _docs/ and checks its links. No cell is run: a page shows its source and saved outputs."""

import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

from fastcore.nbio import write_nb
from nbdev.frontmatter import FrontmatterProc
from nbdev.process import NBProcessor
from nbdev.processors import hide_, strip_ansi

ROOT = Path(__file__).resolve().parents[1]
NO_QUARTO = """\
There is no `quarto` on the PATH. Install it from https://quarto.org/docs/get-started/, or from conda-forge:
    micromamba create -n quarto -c conda-forge quarto
    micromamba run -n quarto make docs"""


def sidebar():
    "The notebooks that the site is made of, relative to nbs/."
    return re.findall(r"\S+\.ipynb", (ROOT / "_quarto.yml").read_text(encoding="utf-8"))


def stage(folder, notebooks):
    "Copy the notebooks to where Quarto reads them, less their directives, hidden cells and Colab's install cell."
    shutil.copytree(ROOT / "nbs/images", folder / "images")
    shutil.copy(ROOT / "_quarto.yml", folder)
    for name in notebooks:
        page = NBProcessor(ROOT / "nbs" / name, [FrontmatterProc, hide_, strip_ansi])
        page.process()
        page.nb.cells = [cell for cell in page.nb.cells if cell.source and not cell.source.startswith("# On Colab")]
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_nb(page.nb, folder / name)


class Page(HTMLParser):
    "The anchors that a page has, and the addresses that it refers to."

    def __init__(self, path):
        super().__init__()
        self.anchors, self.links = {""}, set()
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.anchors.update(value for name, value in attrs if name == "id")
        self.links.update(value for name, value in attrs if name in ("href", "src") and value)


def broken_links(site):
    "Each page and link whose file or anchor is not in the site. Links to other sites are not followed."
    pages = {path: Page(path) for path in sorted(site.rglob("*.html"))}
    files = {site, *site.rglob("*")}
    for path, page in pages.items():
        for link in sorted(page.links):
            url = urlsplit(link)
            if url.scheme or url.netloc:
                continue
            target = (path.parent / unquote(url.path)).resolve() if url.path else path
            if target not in files or (target in pages and unquote(url.fragment) not in pages[target].anchors):
                yield f"{path.relative_to(site).as_posix()}: {link}"


if __name__ == "__main__":
    quarto, source, site = shutil.which("quarto") or sys.exit(NO_QUARTO), ROOT / "_proc", ROOT / "_docs"
    for folder in filter(Path.exists, (source, site)):
        shutil.rmtree(folder)
    stage(source, sidebar())
    subprocess.run([quarto, "render", source], check=True)
    (source / site.name).rename(site)
    if broken := list(broken_links(site)):
        sys.exit("\n".join(["Broken links:", *broken]))
    print("No link is broken. To read the site: python -m http.server --bind 127.0.0.1 --directory _docs")
