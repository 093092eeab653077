"""The console view of the event log."""

import pytest

from tandem.cluster.errors import ConfigError, StartFailed
from tandem.cluster.process.console import ConsoleView
from tandem.cluster.process.event_log import EventLog


@pytest.mark.parametrize(("error", "raised"), [(ValueError, ConfigError), (RuntimeError, StartFailed)])
def test_a_replica_that_cannot_start_ends_the_server_only_if_no_other_serves(tmp_path, capsys, error, raised):
    view, events = ConsoleView(tmp_path / "events"), EventLog(tmp_path / "events")
    events.fail(error("no GPU"))
    with pytest.raises(raised, match="no GPU"):
        view.update()
    view.others_serve = True
    events.fail(error("still no GPU"))
    view.update()
    assert "a replica could not start, and is tried again: still no GPU" in capsys.readouterr().err
