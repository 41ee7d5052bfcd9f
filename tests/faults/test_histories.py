"""The first few of the histories that `make faults` plays."""

from tests.faults.histories import play


def test_a_run_keeps_and_resumes_what_the_rules_say():
    seen, failures = play(range(20))
    assert not failures, "\n".join(failures.values())
    assert {"resume", "load", "NaN", "rollback", "crash", "damage", "wipe", "hold"} <= seen.keys()
