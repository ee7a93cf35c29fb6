"""The allocators that are compared."""

from benchmarks.contest import KEEP_IDLE_PAGES, Contender

CONTENDERS = {
    "glibc": Contender(),
    "jemalloc": Contender("jemalloc"),
    "jemalloc tuned": Contender(
        "jemalloc",
        {"MALLOC_CONF": "thp:always,metadata_thp:auto,dirty_decay_ms:-1,muzzy_decay_ms:-1"},
    ),
    "tcmalloc": Contender("tcmalloc_minimal"),
    "mimalloc": Contender("mimalloc"),
    "memstow": Contender(install_options=KEEP_IDLE_PAGES),
}
