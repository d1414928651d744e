"""The examples in docs/, so that tests run what readers copy."""

import re
import tomllib

from tests.support.external import ROOT


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def documented_service(page):
    return tomllib.loads(blocks(page, "toml")[0])["services"][0]
