"""Options that name files."""

import numpy

import headrace


def test_a_tilde_is_the_home_folder(tmp_path, path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "config.json").write_text('{"trace": "~/trace.json"}')
    monkeypatch.setenv("HEADRACE_CONFIG", "~/config.json")
    headrace.save({"w": numpy.ones(4)}, path, engine=headrace.Engine())
    assert "Headrace" in (tmp_path / "trace.json").read_text()
