"""The commands, flags, settings and links in the manual exist."""

import re
from dataclasses import fields

import typer.main

from itwin_profile.cli import app
from itwin_profile.settings import Settings
from tests.support.docs import PAGES, blocks
from tests.support.lab import ROOT


def test_commands_and_their_flags_exist():
    commands = typer.main.get_command(app).commands
    lines = [line for block in blocks("sh") for line in re.findall(r"itwin-profile ([\w-]+)( [^#\n]*)?", block)]
    assert len(lines) > 10
    for name, rest in lines:
        flags = {flag for parameter in commands[name].params for flag in parameter.opts}
        assert set(re.findall(r"--[\w-]+", re.split(r"\.py\b| -- ", rest)[0])) <= flags
    assert [name for name in commands if f"`{name}" not in PAGES[ROOT / "docs/commands.md"]] == []


def test_every_setting_is_documented():
    assert [each.name for each in fields(Settings) if f"`{each.name}`" not in PAGES[ROOT / "docs/settings.md"]] == []


def test_links_lead_somewhere():
    broken = []
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            headings = re.findall(r"^#+ (.*)", target.read_text() if anchor and target.exists() else "", re.MULTILINE)
            anchors = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
