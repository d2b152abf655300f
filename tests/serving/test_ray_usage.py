"""Ray is never started unless its usage process can be kept from running."""

import pytest
import ray
from ray._private.node import Node

from detbake import DetbakeError
from detbake.serving.ray_data import LOCAL, _connected


@pytest.mark.parametrize("change", ["removed", "no longer called"])
def test_a_ray_whose_usage_process_has_moved_is_not_started(change, monkeypatch):
    monkeypatch.setattr(ray, "init", lambda *arguments, **options: pytest.fail("Ray was started"))
    if change == "removed":
        monkeypatch.delattr(Node, "start_api_server")
    else:
        monkeypatch.setattr(Node, "start_head_processes", lambda node: node.start_dashboard())
    with pytest.raises(DetbakeError, match=r"usage reporting .* cannot be turned off"), _connected(LOCAL):
        pass


def test_the_installed_ray_starts_without_it(monkeypatch):
    original, seen = Node.start_api_server, []
    monkeypatch.setattr(ray, "init", lambda *arguments, **options: seen.append(Node.start_api_server))
    with _connected(LOCAL):
        assert seen and seen[0] is not original
