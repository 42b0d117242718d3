"""Pairs two models' inner tensors: by structure where the graphs match, and by value where they do not."""

import math
from collections.abc import Callable, Sequence

from tensorkind.checking.pairing.by_structure import StructuralPairing
from tensorkind.checking.pairing.by_value import pair_by_value
from tensorkind.checking.pairing.groups import Group, groups_of
from tensorkind.checking.pairing.layouts import layouts
from tensorkind.checking.pairing.likeness import likeness
from tensorkind.checking.pairing.matching import ALIKE_DB, Matching
from tensorkind.checking.pairing.pairs import Pair
from tensorkind.checking.pairing.structure import LANDMARKS, Structures
from tensorkind.checking.sketch import Glimpses

# Runs the models again with one of them fed the other's values at these pairs, which undoes all earlier errors.
Realign = Callable[[Sequence[Pair]], Glimpses]
MOST_ROUNDS = 12  # each loads a model, and gets past one more fault on every path


def pair_tensors(structures: Structures, seen: Glimpses, given: Sequence[Pair], realign: Realign) -> list[Pair]:
    """`given` holds the inputs and outputs, which are among the result."""
    earlier: set[object] = set()
    cut: Sequence[Pair] = ()
    for _ in range(MOST_ROUNDS):
        matching = Matching(structures, seen, given)
        is_settled = _pair_once(matching, cut)
        found = frozenset((pair.names, pair.axes) for pair in matching.pairs)
        if is_settled or found in earlier or len(matching.pairs) == len(given):
            break
        earlier.add(found)
        seen, cut = realign(matching.pairs), matching.pairs
    return matching.pairs


def _pair_once(matching: Matching, cut: Sequence[Pair]) -> bool:
    """Returns whether the values left nothing in doubt. After a pair in `cut` they are alike in any case."""
    structures = matching.structures
    if not all(structure.graph.operators for structure in structures):
        _pair_dump(matching)
        return True
    by_structure = StructuralPairing(matching)
    by_structure.follow(list(matching.pairs))
    by_structure.follow(pair_by_value(matching))
    is_settled, cut_names = True, {pair.names[0] for pair in cut}

    def is_alike(group: Group) -> bool:
        written = {name for operator in group.spans[0].operators for name in operator.outputs} - {group.pair.names[0]}
        return written.isdisjoint(cut_names) and likeness(group.pair, matching.seen).variation_db >= ALIKE_DB

    for group in filter(_has_parts, groups_of(structures, matching.pairs)):
        # A maximum and an average of smooth values are alike, and would leave the blame to the next layer.
        are_pools = all(span.working[0].kind.endswith("pool") for span in group.spans)
        if not (agrees := is_alike(group)) or are_pools or min(len(s.having(*LANDMARKS)) for s in group.spans) > 1:
            count = len(matching.pairs)
            by_structure.bridge(group)
            is_settled &= agrees and count == len(matching.pairs)
    for group in groups_of(structures, matching.pairs) if by_structure.can_isolate else ():
        if len(group.spans[0].operators) > 1 and not is_alike(group):
            by_structure.isolate(group)
    return is_settled and not matching.is_guessed


def _has_parts(group: Group) -> bool:
    return min(len(span.working) for span in group.spans) > 1


def _pair_dump(matching: Matching) -> None:
    """A dump has no operators. Its tensors pair by name, else by value, else with whatever they still resemble."""
    ours, theirs = matching.structures
    for name in (name for name in theirs.places if name in theirs.observed and name in ours.observed):
        orders = layouts(ours.example[name].shape, theirs.example[name].shape, any_order=False)
        options = [matching.between((name, name), axes) for axes in orders]
        if options:
            matching.add(max(options, key=lambda pair: max(likeness(pair, matching.seen).variation_db, 0)))
    pair_by_value(matching)
    pair_by_value(matching, least_db=-math.inf)
