"""docs/search-and-ads.md, run as it is written."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.programs import find_program
from support.servers import Server, environment

PAGE = (Path(__file__).parents[2] / "docs" / "search-and-ads.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_every_command_does_what_the_page_says(tmp_path):
    find_program("curl", "curl")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

    def run(script):
        variables = environment(PATH=path, no_proxy="*")
        return subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, env=variables, text=True)

    train, *requests = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
    run(train)
    with Server(tmp_path / "models", tmp_path) as server:
        results, ads = (json.loads(run(each.replace(":8000", f":{server.port}"))) for each in requests)
    assert results["items"] == ["2", "3", "1"] and results["scores"][0] > 5 * results["scores"][2]
    assert ads["items"] == ["13", "3"]
    assert ads["values"] == pytest.approx([ads["scores"][0] * 2.5, ads["scores"][1] * 0.4], rel=1e-5)
