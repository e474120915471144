"""From the graph of an IterableDataset to a plan."""

import copy
import os
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

from resumable.errors import UnsupportedSourceError
from resumable.order.quota import whole_weights
from resumable.order.recipes import Recipe
from resumable.order.rng import digest
from resumable.order.windows import USUAL_OPEN_SHARDS, Shuffle
from resumable.sources.base import Appended, Options, Source, shuffle_settings
from resumable.sources.huggingface import leaves, nodes, ranges, skipped_rows
from resumable.sources.huggingface.decoding import Formatting
from resumable.sources.huggingface.names import sample_of_tables
from resumable.sources.huggingface.nodes import LEAVES, PASSED_OVER, RANGES, SHUFFLE, Node, NodeTraits, contains, kind
from resumable.sources.huggingface.reordering import (
    blocks_reordering,
    in_original_order,
    original_order,
    require_whole_numbering,
)
from resumable.sources.huggingface.shards import TableShard
from resumable.sources.huggingface.stages import STAGES, NodeStage, needs_whole_stream, reads_tables, split_stage
from resumable.sources.huggingface.whole_stream import WholeStream
from resumable.state.cursors import Cursor
from resumable.state.samples import Sample
from resumable.state.settings import Contents, Settings
from resumable.storage.stores import restart_fsspec
from resumable.streams.base import Plan, Stream
from resumable.streams.context import Context
from resumable.streams.holding.blocks import staged
from resumable.streams.mixing.mixture import Mixed, Until
from resumable.streams.mixing.sequence import Chained, Repeated
from resumable.streams.shards.shard import Shard
from resumable.streams.shards.shard_list import Entry
from resumable.streams.shards.sharded import Sharded
from resumable.streams.shuffling.window import Shuffled
from resumable.streams.stages.decoding import Decoded

_INTERLEAVES = ("CyclingMultiSourcesExamples", "RandomlyCyclingMultiSourcesExamples")
_UNTIL: dict[str, Until] = {
    "first_exhausted": "first",
    "all_exhausted": "all",
    "all_exhausted_without_replacement": "each",
}


def adapt_pipeline(dataset: Any, options: Options) -> Source:
    root = dataset._ex_iterable
    compiler = _Compiler(dataset, options)
    appended = None if contains(root, SHUFFLE) else options.shuffle()
    reformats = bool(dataset._formatting or (dataset.features and NodeTraits.of(root).features != dataset.features))
    plan = compiler.window(compiler.compile(root, _Above(appended, as_tables=reformats)), appended)
    seed = compiler.shuffles[-1].seed if compiler.shuffles else options.seed_or(0)
    settings = shuffle_settings(seed, compiler.shuffles[-1] if compiler.shuffles else None, compiler.contents())
    settings = settings._replace(
        stages=compiler.stages_digest(),
        filters=digest(compiler.filters) if compiler.filters else None,
        samples=tuple(compiler.samples) if all(isinstance(shard, TableShard) for shard in compiler.shards) else (),
        arguments=digest(compiler.arguments) if compiler.arguments else None,
    )
    decoder = Formatting(NodeTraits.of(root), dataset.features, dataset._formatting, dataset._token_per_repo_id)
    if isinstance(plan, Shuffled):
        plan.decoder = decoder
    split = dataset._distributed
    return Source(
        _ForkSafe(plan, decoder),
        seed,
        len(compiler.shards),
        settings,
        split and (split.rank, split.world_size),
        appended_since=compiler.appended_since,
        names_seed=compiler.names_seed,
    )


class _ForkSafe(Decoded):
    def open(self, context: Context, cursor: Cursor | None) -> Stream:
        restart_fsspec(os.getpid())
        return super().open(context, cursor)


@dataclass(frozen=True)
class _Above:
    """What the later stages of a pipeline imply for a node."""

    shuffle: Shuffle | None
    as_tables: bool  # whether `datasets` would read it as Arrow, where a shuffle has another order
    reorderings: tuple[Any, ...] = ()  # the RNGs with which `.shuffle()` has permuted its shards


class _Compiler:
    def __init__(self, dataset: Any, options: Options) -> None:
        self._dataset = dataset
        self._options = options
        self.shards: list[Shard] = []
        self._shared_arguments: list[list[str]] = []  # of each shard's leaf
        self.stages: list[Any] = []
        self.shuffles: list[Shuffle] = []
        self.filters: list[str] = []
        self.samples: list[Sample] = []
        self.arguments: list[str] = []
        self.names_seed = False

    def contents(self, appended: int = 0) -> Contents:
        identities = self._identities()[: len(self.shards) - appended]
        return Contents(len(identities), "shards", digest(identities))

    def _identities(self) -> list[Any]:
        return [(shard.identity(), *shared) for shard, shared in zip(self.shards, self._shared_arguments, strict=True)]

    def stages_digest(self, appended: int = 0) -> str:
        return digest([self.stages[: len(self.stages) - appended], self.shuffles])

    def appended_since(self, earlier: Settings) -> Appended | None:
        files = len(self.shards) - (earlier.source.size if earlier.source else 0)
        stages = [count for count in range(len(self.stages) + 1) if self.stages_digest(count) == earlier.stages]
        fits = stages and files >= 0 and self.contents(files) == earlier.source
        return Appended(files, stages[0]) if fits else None

    def compile(self, node: Node, above: _Above) -> Plan:
        name = kind(node)
        if name in LEAVES:
            return self._leaf(node, above)
        if name in PASSED_OVER:
            return self.compile(node.ex_iterable, above)
        if name in STAGES:
            return self._stage(node, above)
        if name in RANGES:
            return self._range(node, above)
        if name in _INTERLEAVES:
            return self._interleave(node, above)
        if name == SHUFFLE:
            return self._shuffle(node, above)
        if name == nodes.CONCATENATION:
            return self._concatenate(node, above)
        if name == "RepeatExamples":
            inner = self.compile(node.ex_iterable, above)
            self.stages.append([name, node.num_times])
            return Repeated(inner, node.num_times and max(0, node.num_times))
        if name == nodes.COLUMNS and self._restores_order(above):  # a shuffle leaves its shards alone
            above = replace(above, reorderings=())
        for child in nodes.children(node):
            self.compile(child, above)  # for the fingerprint
        self.stages.append([type(node).__name__])
        remedy = "Apply that stage once and save the result."
        return self._whole_stream(node, above, f"a stage that resumable does not know ({type(node).__name__})", remedy)

    def window(self, plan: Plan, shuffle: Shuffle | None) -> Plan:
        if not shuffle:
            return plan
        self.shuffles.append(shuffle)
        self.stages.append(["shuffle"])
        return Shuffled(plan, shuffle.buffer, shuffle.seed)

    def _leaf(self, node: Node, above: _Above) -> Plan:
        order = original_order(node.num_shards, above.reorderings)
        shards = leaves.leaf_shards(node, order, self._options.rules)
        self.shards += shards
        if tables := [shard.dataset for shard in shards if isinstance(shard, TableShard)]:
            self.samples.append(sample_of_tables(tables))
        shared = leaves.shared_arguments(node)
        if shared and self._options.rules.checks_on_proof:  # they may contain a scratch folder or a token
            self.arguments += shared
            shared = []
        filters = list(filter(None, [leaves.row_filter(node)]))
        self._shared_arguments += [shared] * len(shards)
        self.filters += filters
        reading = digest([shared, filters])
        for shard in shards:
            shard.reading = reading
        return Sharded([Entry(shard) for shard in shards], above.shuffle)

    def _seed_of(self, node: Node) -> int | None:
        """Return a shuffle's seed, or None if the user passed none. NumPy then picks another one in each process."""
        generator = node.generator.bit_generator
        seeds = generator.seed_seq
        if hasattr(seeds.entropy, "__len__"):
            seed = int(digest([int(word) for word in seeds.entropy]), 16)
        elif (seed := int(seeds.entropy)) >= 1 << 64:
            return None
        self.names_seed = True
        state = repr(generator.state["state"])
        if not seeds.spawn_key and state == repr(type(generator)(seeds).state["state"]):
            return seed
        # The RNG was spawned, or has already produced values.
        return int(digest([seed, state]), 16) if self._options.rules.seeds_by_generator_state else seed

    def _shuffle_of(self, node: Node) -> Shuffle | None:
        # `datasets` 5 opens one shard after a `skip` or `take` only because it cannot reorder them.
        usual = contains(node, *RANGES) or hasattr(self._dataset, "_shuffling")
        open_shards = getattr(node.ex_iterable, "max_input_shards", USUAL_OPEN_SHARDS if usual else 1)
        return self._options.shuffle(node.buffer_size, self._seed_of(node) or 0, open_shards)

    def _shuffle(self, node: Node, above: _Above) -> Plan:
        shuffle = self._shuffle_of(node)
        is_blocked = contains(node, *RANGES)
        if is_blocked and not blocks_reordering(node):
            is_blocked = not self._options.rules.restores_shard_order
        reordered = not hasattr(self._dataset, "_shuffling") and not is_blocked
        reorderings = (node.generator, *above.reorderings) if reordered else ()
        return self.window(self.compile(node.ex_iterable, _Above(shuffle, above.as_tables, reorderings)), shuffle)

    def _restores_order(self, above: _Above) -> bool:
        return bool(above.reorderings) and self._options.rules.restores_shard_order

    def _stage(self, node: Node, above: _Above) -> Plan:
        chain, below = split_stage(node)
        plan = self.compile(below, replace(above, as_tables=reads_tables(node, above.as_tables)))
        if needs_whole_stream(node):
            self.stages.append(["unbounded batch"])
            return self._whole_stream(node, above, "a batch with no fixed size", "Give it a batch_size.")
        stage = NodeStage(chain, below, self._options.rules)
        self.stages.append(stage.settings())
        if getattr(node, "with_indices", False):
            if not (_in_source_order(plan, below) and plan.seekable):
                remedy = "Number the rows first, on Parquet or Arrow data, before any filter or shuffle."
                return self._whole_stream(node, above, "with_indices", remedy)
            entries = []
            index = 0
            for shard, stages, _ in plan.entries:
                entries.append(Entry(shard, (*stages, stage.counting_from(index - shard.first_row))))
                index += shard.count()
            return Sharded(entries, plan.shuffle)
        # Unshuffled, a batch may span shards, as it does in the source.
        if isinstance(plan, Sharded) and (plan.shuffle or stage.batch_rows == 1):
            return Sharded([Entry(shard, (*stages, stage)) for shard, stages, _ in plan.entries], plan.shuffle)
        return staged(plan, stage)

    def _range(self, node: Node, above: _Above) -> Plan:
        if (skip := skipped_rows.findable(node, above.as_tables)) and self._can_find(skip):
            plan = self.compile(skip.below, replace(above, reorderings=()))
            found = skip.leave_out(plan, not hasattr(self._dataset, "_shuffling"), self._options.retrier())
            self.stages.append([kind(node), skip.rows, found])
            return plan
        plan = self.compile(node.ex_iterable, replace(above, reorderings=()))
        self.stages.append([kind(node), node.n])
        takes = kind(node) == "TakeExamples"
        if _in_source_order(plan, node) and (plan.seekable or not takes or node.n <= ranges.LARGEST_COUNTED_TAKE):
            head, tail = ranges.divide(plan.entries, max(0, node.n), self._options.retrier())
            return Sharded(head if takes else tail, above.shuffle)
        cause = f"a {'take' if takes else 'skip'} after a stage whose rows cannot be counted"
        remedy = "Split the data by files, or call skip and take first, on Parquet or Arrow data."
        return self._whole_stream(node, above, cause, remedy)

    def _can_find(self, skip: skipped_rows.Skip) -> bool:
        is_seeded = not skip.shuffle or self._seed_of(skip.shuffle) is not None
        return is_seeded and self._options.rules.finds_skipped_rows

    def _concatenate(self, node: Node, above: _Above) -> Plan:
        inside = _Above(above.shuffle, above.as_tables and bool(node.iter_arrow))
        if above.reorderings:
            require_whole_numbering(node)
        order = original_order(len(node.ex_iterables), above.reorderings)
        plans = [self.compile(node.ex_iterables[place], inside) for place in order]
        sharded = [plan for plan in plans if isinstance(plan, Sharded)]
        if len(sharded) < len(plans):
            return Chained(plans)
        return Sharded([entry for plan in sharded for entry in plan.entries], above.shuffle)

    def _interleave(self, node: Node, above: _Above) -> Plan:
        if nodes.is_empty_interleave(node):
            return Sharded([], above.shuffle)
        inside = replace(above, as_tables=above.as_tables and bool(node.iter_arrow))
        shares = getattr(node, "probabilities", None)
        shares = [1] * len(node.ex_iterables) if shares is None else shares
        used = {f"{place:02}": place for place, share in enumerate(shares) if share > 0}
        plans = {name: self.compile(node.ex_iterables[place], inside) for name, place in used.items()}
        weights = whole_weights({name: shares[place] for name, place in used.items()})
        self.stages.append(["interleave", weights, node.stopping_strategy])
        return Mixed(plans, Recipe(weights, staggered=True), _UNTIL[node.stopping_strategy])

    def _whole_stream(self, node: Node, above: _Above, cause: str, remedy: str) -> Plan:
        inside = list(nodes.walk(node))
        if any(self._seed_of(inner) is None for inner in inside if kind(inner) in (SHUFFLE, _INTERLEAVES[1])):
            raise UnsupportedSourceError(
                f"Because of {cause}, the rows depend on a shuffle or interleave that has no seed, so they "
                "would differ in each process. Pass seed= to it."
            )
        shuffles = [inner for inner in inside if kind(inner) == SHUFFLE]
        self.stages.append([[inner.buffer_size, self._seed_of(inner)] for inner in shuffles])
        if shuffles and getattr(self._dataset, "_shuffling", None):  # `datasets` 3 and 4 reorder shards late
            last = shuffles[0] if self._options.rules.restores_shard_order else self._dataset._shuffling
            node = node.shuffle_data_sources(copy.deepcopy(last.generator))
        elif self._restores_order(above):
            node = in_original_order(node, above.reorderings)
        endless = not contains(node, "TakeExamples") and contains(node, "RepeatExamples", "Examples")
        shard = WholeStream(
            node,
            above.as_tables and bool(node.iter_arrow),
            endless,
            cause,
            remedy,
            digest([self._identities(), self.stages]),
            self.shards[-sum(inner.num_shards for inner in inside if kind(inner) in LEAVES) :],
            self._options.retrier(),
        )
        # The rows are those of epoch 0. A shuffle window reorders them in each epoch.
        shuffle = self._shuffle_of(shuffles[0]) if shuffles and not above.shuffle else None
        return self.window(Sharded([Entry(shard)], above.shuffle), shuffle)


def _in_source_order(plan: Plan, node: Node) -> TypeGuard[Sharded]:
    """Whether the node's rows are the plan's raw rows, one for one."""
    if not isinstance(plan, Sharded) or contains(node, SHUFFLE):
        return False
    return plan.keeps_count and not any(shard.caveat for shard, _, _ in plan.entries)
