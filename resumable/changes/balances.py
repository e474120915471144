"""Carries each mixture's position, and each member's deficit against its share, over a change."""

from collections.abc import Sequence

from resumable.state.layout import Balance, LaneStop, Layout, MixtureLayout
from resumable.state.metrics import LaneView, amounts, positions
from resumable.streams.mixing.stream import MixtureCursor
from resumable.streams.mixing.turns import dues_after, first_stretch, shares_in

DIGITS = 3


def balances_after(saved: Layout, current: Layout, old_lanes: Sequence[LaneView], lanes: int) -> dict[str, Balance]:
    reached = positions(saved, old_lanes)
    # A mixture inside a source keeps its count in its lane's cursors, through any change.
    balances = {key: balance for key, balance in (saved.balances or {}).items() if key not in (saved.mixtures or {})}
    for key, old in (saved.mixtures or {}).items():
        new = (current.mixtures or {}).get(key)
        before = (saved.balances or {}).get(key, Balance())
        balances[key] = Balance(reached.get(key, 0))
        if not new or not old.recipe.staggered:
            continue
        owed = [_owed(key, old, before, lane, number, len(old_lanes)) for number, lane in enumerate(old_lanes)]
        if new.recipe.names == old.recipe.names and lanes == len(old_lanes):
            balances[key] = Balance(reached.get(key, 0), tuple(owed), before.phases)
        else:
            # The lanes get other phases. A balance from under the old ones would make many of them act at once.
            shared = {
                name: round(sum(task.get(name, 0) for task in owed) / lanes, 2 * DIGITS) for name in new.recipe.names
            }
            balances[key] = Balance(reached.get(key, 0), (shared,), saved.generation + 1)
    return balances


def _owed(
    key: str, mixture: MixtureLayout, balance: Balance, lane: LaneView, number: int, lanes: int
) -> dict[str, float]:
    """Return how far each member is behind its share in one lane, at the last row that was trained on."""
    if not key and lane.cursor.switches:  # its weights may have changed among the rows that a packer has buffered
        return {}
    at = MixtureCursor.expect(lane.stops.get(key, LaneStop()).at) or MixtureCursor({})
    recipe = mixture.recipe
    stretch = at.stretch or first_stretch(mixture.recipe, balance, number)
    shares, _ = shares_in(stretch, recipe, balance.position + stretch.start * lanes, lanes)
    turns = amounts(lane.stops, key, mixture)
    for name, member in at.members.items() if not mixture.by else ():
        turns[name] += member.picks - member.rows  # those that it got after it had run out
    dues = dues_after(stretch, shares, sum(turns.values()))
    owed = {name: round(due - turns[name], DIGITS) for name, due in zip(recipe.names, dues, strict=True)}
    return {name: amount for name, amount in owed.items() if amount and not at.ended}
