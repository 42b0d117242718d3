"""Cut copies of both models. In one, whatever read a paired tensor reads a new input instead."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest

from tensorkind.checking.measuring.constants import operators_behind
from tensorkind.checking.pairing.groups import Group
from tensorkind.checking.pairing.pairs import Pair
from tensorkind.checking.pairing.structure import Structure
from tensorkind.checking.sides.protocol import CANDIDATE, REFERENCE, Sample, Values, started
from tensorkind.checking.sketch import Glimpses
from tensorkind.checking.windows.survey import Survey
from tensorkind.checking.windows.walk import are_light, in_windows, is_about_a_window, weight_load
from tensorkind.numerics.arrays import Array

Run = Callable[[Values], Values]


@dataclass(frozen=True)
class Window:
    groups: Sequence[Group]
    sizers: Sequence[Pair]  # of which only the shape is read; fed all the same, or all before them would have to run
    leads: Sequence[tuple[Sample, Values]]
    upcoming: Sequence[Group] = ()  # the next window's, if there is room for their weights beside this one

    def fed(self, groups: Iterable[Group]) -> list[Pair]:
        return list({pair.names: pair for pair in (*self.sizers, *(r for g in groups for r in g.reads))}.values())


class Cuts:
    def __init__(self, survey: Survey) -> None:
        self.survey, self.sides = survey, survey.sides
        ours, theirs = (Structure(side.graph, survey.seen[0][side.position]) for side in self.sides)
        self.structures = ours, theirs
        # The lead supplies the tensors: the reference, unless the candidate cannot be fed them.
        self.lead = REFERENCE if self.sides[CANDIDATE].cut else CANDIDATE
        self.follower = 1 - self.lead
        self.is_lead_fixed = self.sides[self.lead].cut is None

    def windows(self, groups: Sequence[Group], pairs: Sequence[Pair]) -> Iterator[Window]:
        """Each is valid until the next one is asked for."""
        survey, lead = self.survey, self.lead

        def load(group: Group) -> float:
            spans = zip(self.structures, group.spans, strict=True)
            return max(weight_load(each.graph, operators_behind(each, span)) for each, span in spans)

        loads = {id(group): load(group) for group in groups}

        def size(group: Group) -> float:
            weights = loads[id(group)]
            largest = max(survey.size(lead, pair.names[lead]) for pair in (group.pair, *group.reads))
            return weights + largest * len(survey.samples)

        parts = list(in_windows(groups, size))
        by_name = [{pair.names[side]: pair for pair in pairs} for side in (0, 1)]
        planned = [Window(part, self._sizers(part, by_name), ()) for part in parts]
        requests = [
            {p.names[lead] for p in (*each.fed(each.groups), *(g.pair for g in each.groups))} for each in planned
        ]
        supply = survey.whole(lead, requests, len(survey.samples))
        ahead: Callable[[], list[Values]] = partial(next, supply)
        for each, later, upcoming in zip_longest(planned, requests[1:], parts[1:]):
            leads = list(zip(survey.samples, ahead(), strict=True))
            # The lead is otherwise mostly idle, but a window that is well over its budget leaves no room for another.
            has_room = later and is_about_a_window(len(leads) * sum(survey.size(lead, name) for name in later))
            ahead = started(partial(next, supply)).result if has_room else partial(next, supply)
            is_light = upcoming and are_light(sum(loads[id(group)] for group in upcoming))
            yield Window(each.groups, each.sizers, leads, upcoming if is_light else ())
            leads.clear()

    def _sizers(self, groups: Sequence[Group], by_name: Sequence[Mapping[str, Pair]]) -> list[Pair]:
        reads = {read.names for group in groups for read in group.reads}
        reached = (
            by_name[side][name]
            for side, structure in enumerate(self.structures)
            for name in structure.graph.upstream([group.pair.names[side] for group in groups], by_name[side])[1]
        )
        return [pair for pair in reached if pair.names not in reads and self._can_feed(pair)]

    def load(
        self, side: int, fed: Iterable[str], outputs: Sequence[str], constants: Mapping[Hashable, Array] | None = None
    ) -> AbstractContextManager[Run]:
        cut, example = self.sides[side].cut, self.structures[side].example
        assert cut
        return cut(outputs, self.survey.routes[side].cuts({name: example[name] for name in fed}), constants or {})

    def feeds(self, pairs: Iterable[Pair], sample: Sample, lead: Values) -> tuple[Values, Values]:
        """The lead's tensors for both cut models, as the nearest real values that both can hold."""
        feeds = dict(sample.feeds[0]), dict(sample.feeds[1])
        for pair in pairs:
            value = lead[pair.names[self.lead]]
            if self.lead == REFERENCE:
                value = value if self.is_lead_fixed else pair.shared(value)
                feeds[CANDIDATE][pair.candidate.name] = pair.to_candidate(value)
            else:
                feeds[REFERENCE][pair.reference.name] = pair.to_reference(value)
            feeds[self.lead][pair.names[self.lead]] = value
        return feeds

    def realigned(self, pairs: Sequence[Pair]) -> Glimpses:
        """Runs the follower again, fed the lead's values at these pairs, which undoes all earlier errors."""
        side, survey = self.follower, self.survey
        by_name = {pair.names[side]: pair for pair in pairs if self._can_feed(pair)}

        def replaced(windows: Sequence[Sequence[str]]) -> Iterator[list[Values]]:
            graph, observable = self.structures[side].graph, survey.routes[side].places
            inputs = [pair for name, pair in by_name.items() if name not in graph.producers]
            fed = [[*inputs, *(by_name[n] for n in graph.upstream(w, observable)[1] if n in by_name)] for w in windows]
            requests = [{pair.names[self.lead] for pair in each} for each in fed]
            for each, leads in zip(fed, survey.whole(self.lead, requests, len(survey.seen)), strict=True):
                yield [self.feeds(each, s, lead)[side] for s, lead in zip(survey.samples, leads, strict=False)]

        return survey.again(side, replaced)

    def _can_feed(self, pair: Pair) -> bool:
        """Two outputs may be paired though their shapes conflict."""
        return pair.fits(*(s.example[name].shape for s, name in zip(self.structures, pair.names, strict=True)))
