"""Engines of one process, against a mock hub."""

from forerun import LLM
from mock_hub import REPO
from test_hub_start import hub, model, retrained, starts  # noqa: F401


def test_a_later_engine_checks_again(starts, model, monkeypatch):  # noqa: F811
    for name, value in starts.env.items():
        monkeypatch.setenv(name, value)
    for files in [model, retrained(model)]:
        commit = starts.hub.publish(files)
        LLM(REPO, device="cpu", threads=1)
        assert starts.ref() == commit
