from rollfit.gateway.reply.breaker import Breaker


def feed(breaker, names, lost):
    for name in names:
        breaker.arrive(name)
        if lost(name):
            breaker.lose(name, "prompt_too_long", 5000 + name)


def test_it_needs_128_rollouts_and_counts_each_once():
    breaker = Breaker(0.5)
    feed(breaker, [*range(127)] * 3, lambda _: True)
    assert not breaker.is_open
    breaker.arrive(127)
    assert breaker.is_open


def test_it_opens_above_the_rate_and_closes_at_half_of_it():
    breaker = Breaker(0.5)
    feed(breaker, range(512), lambda name: name >= 256)
    assert not breaker.is_open
    breaker.lose(255, "task_cut", None)
    assert breaker.is_open
    for part in ("257 of the last 512", "prompt_too_long (256)", "5256 to 5511", "server's window"):
        assert part in breaker.explain()
    feed(breaker, range(512, 512 + 383), lambda _: False)
    assert breaker.is_open
    breaker.arrive(-1)
    assert not breaker.is_open


def test_a_rate_of_one_never_opens():
    breaker = Breaker(1)
    feed(breaker, range(600), lambda _: True)
    assert not breaker.is_open
