"""The application on the web service page, served by several workers on loopback."""

import http.client
import json
import re
import shlex
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

import bayesbandits as bb

PAGE = (Path(__file__).parents[2] / "docs" / "web-service.md").read_text(encoding="utf-8")
APPLICATION, MAINTENANCE = re.findall(r"```py\n(.*?)```", PAGE, re.DOTALL)
CONTEXT = {"age": 41, "device": "phone"}


@pytest.fixture
def post(tmp_path):
    pytest.importorskip("gunicorn")
    (tmp_path / "service.py").write_text(APPLICATION)
    command = re.search(r"^gunicorn .*", PAGE, re.MULTILINE)[0].replace("--workers 3", "--workers 2")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, command = listener.getsockname()[1], command.replace("127.0.0.1:8000", f"fd://{listener.fileno()}")
        arguments = [sys.executable, "-m", *shlex.split(command), "--no-control-socket"]
        server = subprocess.Popen(arguments, cwd=tmp_path, pass_fds=[listener.fileno()])

    def send(route, body):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
            connection.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, json.load(response)

    yield send
    server.terminate()
    server.wait(120)


def test_workers_share_one_agent_and_count_each_click_once(post, tmp_path, monkeypatch):
    decisions = []
    with ThreadPoolExecutor(4) as clients:
        # Each worker's ids start alike, so this goes on until both have made decisions.
        while len({decision["id"].split("-")[0] for decision in decisions}) < 2:
            assert len(decisions) < 20_000, "only one worker ever answered"
            decisions += [
                answer for _, answer in clients.map(lambda _: post("/choose", {"context": CONTEXT}), range(16))
            ]
        clicked = [decision["id"] for decision in decisions[-16::2]]
        answers = list(clients.map(lambda id: post("/click", {"id": id}), clicked * 3))
    assert {status for status, _ in answers} == {200} and sum(answer["counted"] for _, answer in answers) == 8
    status, answer = post("/choose", {"context": {"age": 41}})
    assert status == 400 and "device" in answer["error"]
    assert post("/click", {"id": "nonsense"})[0] == 400

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        bb.Agent, "diagnose", bb.Agent.__repr__
    )  # It has tests of its own, and takes seconds to compile.
    exec(MAINTENANCE, {"bb": bb})
    ledger = bb.Agent.load("backup.db").decisions().set_index("id")
    assert ledger["propensity"].to_dict() == {decision["id"]: decision["propensity"] for decision in decisions}
    assert set(ledger.index[ledger["status"] == "held"]) == set(clicked)
    assert post("/choose", {"context": CONTEXT, "available": ["travel"]})[1]["arm"] == "travel"
