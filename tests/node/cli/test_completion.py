"""Completion, with the Tab key in a real bash."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.daemon import TALLYNODE


def test_tab_completes_commands_options_files_and_peers(nodes, screen, tmp_path):
    (tmp_path / "prompts.txt").touch()
    path = f"{Path(TALLYNODE).parent}:{os.environ['PATH']}"
    with subprocess.Popen(
        ["bash", "--norc", "--noprofile", "-i"],
        cwd=tmp_path,
        env={"PATH": path, "PS1": "ready> ", "TERM": "dumb", "HOME": str(tmp_path)}
        | {"TALLYNODE_CONFIG": str(nodes.buyer.config)},
        start_new_session=True,
        **dict.fromkeys(("stdin", "stdout", "stderr"), screen.device),
    ) as bash:
        try:
            screen.wait_for("ready> ")
            screen.type('eval "$(tallynode completion bash)"; PS1=set$PS1\n')
            screen.wait_for("setready> ")
            screen.type("tallynode bu\tse\techo --max-p\t5 --batch pro\t")
            screen.wait_for("tallynode buy seller echo --max-price 5 --batch prompts.txt")
        finally:
            bash.kill()


@pytest.mark.parametrize(("shell", "begins"), [("zsh", "#compdef tallynode"), ("fish", "function")])
def test_other_shells_get_their_own_script(shell, begins):
    script = subprocess.check_output([TALLYNODE, "completion", shell], text=True)
    assert script.startswith(begins)
    assert f"_TALLYNODE_COMPLETE={shell}_complete" in script
