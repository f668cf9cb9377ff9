"""Rates and shares of time, on made-up histories of a slot."""

import pytest

from edgepool.scheduler.planning.rates import CurrentTask, FinishedTask, recent_period


def history(now, seconds, rows, gap=0.0, start=0.0, jobs="a"):
    """What has finished by `now` and what is under way, if tasks follow each other from `start`."""
    finished = []
    while start + seconds <= now:
        job = jobs[len(finished) % len(jobs)]
        finished.append(FinishedTask(job, start, start + seconds, rows, seconds / 4))
        start += seconds + gap
    current = CurrentTask(jobs[len(finished) % len(jobs)], start, rows) if start <= now else None
    return finished[-48:], current, now


@pytest.mark.parametrize(("seconds", "rows"), [(0.01, 1), (0.4, 64), (7, 500), (90, 1)])
def test_the_rate_is_steady_whatever_the_size_of_tasks(seconds, rows):
    for step in range(11, 400, 7):
        recent = recent_period(*history(step * seconds / 10, seconds, rows))
        assert recent.rate() == pytest.approx(rows / seconds)
        assert recent.rate_of("a", 0) == pytest.approx(rows / seconds)


def test_time_between_tasks_counts_and_the_shares_say_where_time_goes():
    recent = recent_period(*history(200.001, seconds=1, rows=10, gap=3))
    assert recent.rate() == pytest.approx(2.5, rel=0.1)
    wanted = {"computing": 1 / 16, "transferring": 3 / 16, "waiting": 3 / 4}
    assert recent.shares() == pytest.approx(wanted, abs=0.03)


def test_jobs_that_take_turns_share_the_rate():
    recent = recent_period(*history(500, seconds=20, rows=40, jobs="ab"))
    assert recent.rate_of("a", 0) == recent.rate_of("b", 0) == pytest.approx(1)


def test_a_pause_counts_neither_while_it_lasts_nor_afterwards():
    before, _, _ = history(10, seconds=0.5, rows=5)
    assert recent_period(before, None, 20).rate() == 0
    assert recent_period(before, None, 20).shares()["waiting"] == 1
    assert recent_period(before, CurrentTask("a", 300, 5), 300.1) is None
    after, current, now = history(302, seconds=0.25, rows=5, start=300)
    assert recent_period(before + after, current, now).rate_of("a", 0) == pytest.approx(20)


def test_the_rate_falls_while_a_task_is_overdue():
    finished, current, _ = history(10, seconds=0.5, rows=5)
    assert recent_period(finished, current, 11).rate() == pytest.approx(10)
    assert recent_period(finished, current, 100).rate() < 1
