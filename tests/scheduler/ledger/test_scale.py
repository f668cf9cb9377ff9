"""Redis's work for a task does not grow with the pool."""

from benchmarks.ledger import measure


def test_commands_for_a_task_stay_flat_to_a_jobs_end(cluster):
    few, _ = measure(cluster, 8, fewest_tasks=64)
    cluster.redis.flushall()
    many, _ = measure(cluster, 64, fewest_tasks=64)
    assert many < 1.2 * few
