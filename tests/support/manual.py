"""The examples in docs/, so that tests run what readers copy."""

import re
import tomllib

from tests.support.external import ROOT


def anchor(heading):
    """The anchor that GitHub makes from a heading."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def section(link):
    """The text under the heading that `link` names, as in "guide/selling.md#sell-an-a2a-agent"."""
    page, _, wanted = link.partition("#")
    _, *parts = re.split(r"(?m)^#{2,} (.+)$", (ROOT / "docs" / page).read_text())
    return dict(zip(map(anchor, parts[::2]), parts[1::2], strict=True))[wanted]


def blocks(link, language):
    return re.findall(rf"^```{language}\n(.*?)^```", section(link), re.DOTALL | re.MULTILINE)


def documented_service(link):
    return tomllib.loads(blocks(link, "toml")[0])["services"][0]
