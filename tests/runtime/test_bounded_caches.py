"""Caches that threads share stay bounded, and can be read while another thread evicts."""

import sys
from concurrent.futures import ThreadPoolExecutor

import memstow
from memstow.torch._explain import JobRecord
from memstow.tune import _registry
from processes import isolated


def race(function, count):
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(4) as threads:
        return list(threads.map(function, range(count)))


@isolated
def test_a_registry_s_untimed_choices():
    _registry._MOST_UNTIMED = 8
    registry = memstow.Registry()

    def choose(number):
        registry.find_or_register(number % 50, {"only": abs}, mode="off")
        return len(registry.choices())

    assert max(race(choose, 3000)) == 8


@isolated
def test_the_jobs_that_explain_lists():
    def publish(number):
        JobRecord().publish(number)
        return len(memstow.explain().jobs)

    assert max(race(publish, 3000)) == 64
    first, second = JobRecord(), JobRecord()
    for record, report in ((first, "outdated"), (second, "second"), (first, "first")):
        record.publish(report)
    assert memstow.explain().jobs[-2:] == ("second", "first")
