"""The first few of the histories that `make faults` plays."""

import pytest

from tests.faults.histories import AutosaveHistory, History, UserHistory, play
from tests.support.marks import needs_data_skipping

pytestmark = needs_data_skipping


def test_a_run_keeps_and_resumes_what_the_rules_say():
    seen, failures = play(History, range(20))
    assert not failures, "\n".join(failures.values())
    assert {"resume", "load", "NaN", "rollback", "crash", "damage", "wipe", "hold"} <= seen.keys()


@pytest.mark.wider
def test_a_user_loses_nothing_gets_what_they_name_and_hears_one_story():
    seen, failures = play(UserHistory, [*range(30), 70, 140, 194, 772])
    assert not failures, "\n".join(failures.values())
    actions = {"add", "edit", "export", "rename", "copy", "link", "move", "split", "strip", "protect"}
    assert {*actions, "stock save", "load", "prune", "export during its save"} <= seen.keys()


@pytest.mark.wider
def test_a_resume_takes_an_autosave_only_where_the_rules_say():
    seen, failures = play(AutosaveHistory, range(10))
    assert not failures, "\n".join(failures.values())
    assert {"took an autosave", "crash", "save", "clean end"} <= seen.keys()
