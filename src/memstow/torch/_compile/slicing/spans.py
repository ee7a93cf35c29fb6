"""Works out which part of each kernel of a chain one slice computes."""

from typing import NamedTuple

from memstow.torch._compile.ir.sized import Use
from memstow.torch._compile.slicing.chains import Chain, Member


class Spans(NamedTuple):
    owned: dict[Member, range]
    """This slice's share of each result that leaves the chain. The shares do not overlap."""
    wanted: dict[Member, range]
    """What later kernels of the chain read of each result, halos included."""

    def made(self, member: Member) -> range:
        return hull(self.owned.get(member), self.wanted.get(member))


def even_count(chain: Chain, count: int) -> int:
    """The fewest slices that are no longer than `count` of them would be."""
    return -(-chain.extent // _length(chain.extent, count))


def spans_of(chain: Chain, index: int, count: int) -> Spans:
    """The spans of one of `count` slices, from the chain's results back to its operands."""
    spans, least = Spans({}, {}), chain.extent
    for member in reversed(chain.members):
        if member.sinks:
            spans.owned[member] = _share(member.extent, least, index, count)
        span = spans.made(member)
        for use, link in member.links.items():
            needed = needed_of_root(member, use, span)
            spans.wanted[link.member] = hull(needed, spans.wanted.get(link.member))
    return spans


def needed_of_root(member: Member, use: Use, span: range) -> range:
    needed, shift = member.cut.way.needed(use, span), member.links[use].path.shift
    return range(needed.start + shift, needed.stop + shift)


def hull(one: range | None, other: range | None) -> range:
    if one is None or other is None:
        return one or other or range(0)
    return range(min(one.start, other.start), max(one.stop, other.stop))


def _length(extent: int, count: int) -> int:
    return -(-extent // count)


def _share(extent: int, least: int, index: int, count: int) -> range:
    """All shares but the last are equally long, so that the middle slices can share their code."""
    length = round(_length(least, count) * extent / least)

    def start(index: int) -> int:
        return extent if index == count else min(index * length, extent - (count - index))

    return range(start(index), start(index + 1))
