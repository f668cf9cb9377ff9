from edgepool.ops.runtime.cores import fastest


def test_little_cores_are_left_out():
    assert fastest(dict(enumerate([405] * 4 + [1024] * 2 + [997] * 2))) == (4, 5, 6, 7)
    assert fastest({0: 1, 1: 1}) == (0, 1)
