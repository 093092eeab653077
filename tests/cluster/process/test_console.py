import pytest

from tandem.cluster.errors import ConfigError, StartFailed
from tandem.cluster.process.console import JournalView
from tandem.cluster.process.event_log import Journal


@pytest.mark.parametrize(("error", "raised"), [(ValueError, ConfigError), (RuntimeError, StartFailed)])
def test_a_replica_that_cannot_start_ends_the_server_only_if_no_other_serves(tmp_path, capsys, error, raised):
    view, journal = JournalView(tmp_path / "journal"), Journal(tmp_path / "journal")
    journal.fail(error("no card"))
    with pytest.raises(raised, match="no card"):
        view.update()
    view.others_serve = True
    journal.fail(error("still no card"))
    view.update()
    assert "a replica could not start, and is tried again: still no card" in capsys.readouterr().err
