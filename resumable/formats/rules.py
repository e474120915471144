"""The order rules of each format. Every difference between them is named here, and nowhere else.

A run keeps the rules that it began with, through all later epochs and checkpoints. Other packages ask `rules_of` for a
run's rules, and see only what to do.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from resumable.state.fingerprints import whole_text
from resumable.state.layout import Layout
from resumable.state.saved import FORMAT_VERSION


class Rules(NamedTuple):
    version: int
    # Format 2 brought these.
    splits_by_bytes: bool = True  # else lanes take strides over one line file
    assigns_by_size: bool = True  # else shards go to the lanes one by one, whatever their sizes
    mixtures_end_job_wide: bool = True  # else a lane ends when its own share of a source does
    seeds_by_generator_state: bool = True  # else only a NumPy generator's first seed counts
    follows_exhaustion_policy: bool = True  # else litdata's `exhaustion_policy` is ignored
    samples_across_shards: bool = True  # else an unshuffled part of a Mosaic stream is its first rows
    # Format 3 brought these.
    names_keep_folders: bool = True  # else a path inside a shard's value counts by its last part alone
    digests_cover_more: bool = True  # else they cover text only after its last "/", and no mapped tokens
    reads_small_chunks: bool = True  # else a chunk of lines is as long as its builder's
    extends_only_bare_mixtures: bool = True  # else an inner mixture beneath a buffer is extended with the outer one
    # Format 4 brought these.
    digests_stable_fields: bool = True  # else a generator's digests also cover the fields that differ between reads
    refuses_doubtful_rows: bool = True  # else `pack` drops media, and a cost counts an array's first dimension
    follows_source_epoch: bool = True  # else `set_epoch` on a wrapped source has no effect
    restores_shard_order: bool = True  # else a later shuffle reorders the files of a pipeline that runs as one stream
    rotates_pieces: bool = True  # else each epoch reads every piece from its first row
    packs_by_mask: bool = True  # else `pack` also packs the tokens that `attention_mask` leaves out
    parses_json_by_object: bool = True  # else odd lines take their values and origins from their chunk
    finds_renamed_shards: bool = True  # else an exclusion needs its shard's exact name
    reruns_without_excluded: bool = True  # else a batch whose rows cannot be traced is excluded whole
    drops_empty_members: bool = True  # else a member that has left a mixture keeps its turns
    follows_trainer_options: bool = True  # else a trainer adds no shuffle, splits no batch, and fills GRPO's last one
    prepares_each_source: bool = True  # else TRL's preparation follows the first row, and "wrapped" packing separates
    names_hide_secrets: bool = True  # else the signature of a URL inside a shard's value is part of its name
    reads_whole_indexes: bool = True  # else Megatron's sequences outside any document, and loss masks, are left out
    finds_skipped_rows: bool = True  # else a `skip` after a shuffle or a filter runs as one stream
    # Format 5 brought these.
    names_hide_credentials: bool = True  # else a shard's name covers its headers and passwords, and never its query
    checks_on_proof: bool = True  # else a digest covers whole rows and all gen_kwargs, and a wrong dtype only warns
    deals_indexed_batches: bool = True  # else each lane reads one range of indices, and a Dataset shuffles in a buffer
    shuffles_as_stock: bool = True  # else Lightning adds no shuffle, and a Trainer adds one beneath any stage
    # Format 6 brought this.
    follows_row_groups: bool = True  # else Parquet files are split and rotated at any row
    # Format 7 brought this.
    rotates_inside_groups: bool = True  # else a piece starts inside a row group only after a known partial pass

    @property
    def sampled_text(self) -> Callable[[str | bytes], object]:
        """The function that selects the part of a string that a digest covers."""
        return whole_text if self.digests_cover_more else _end_of_text


class RecordingRules(Rules):
    """Rules that record which flags are read. A build is valid under any other rules that agree on those flags."""

    def __init__(self, *_: object) -> None:
        self.flags_read: set[str] = set()

    def __getattribute__(self, name: str) -> Any:
        if name in Rules._fields[1:]:
            self.flags_read.add(name)
        return super().__getattribute__(name)


def _end_of_text(value: str | bytes) -> object:
    return value.rpartition("/")[2][:256] if isinstance(value, str) else (len(value), value[:256])


CURRENT = Rules(FORMAT_VERSION)
# A lane of this format could record a call of `set_weights` after its mixture had ended. That call had no effect.
LAST_WITH_LATE_SWITCHES = 4


def _before(version: int, first_new_rule: str) -> Rules:
    """Return the rules of an older format, in which `first_new_rule` and all later rules are off."""
    return Rules(version, **dict.fromkeys(Rules._fields[Rules._fields.index(first_new_rule) :], False))


_FORMAT_6 = _before(6, "rotates_inside_groups")
_FORMAT_5 = _before(5, "follows_row_groups")
_FORMAT_4 = _before(4, "names_hide_credentials")
_FORMAT_3 = _before(3, "digests_stable_fields")
_FORMAT_2 = _before(2, "names_keep_folders")
_FORMAT_1 = _before(1, "splits_by_bytes")
BY_VERSION = {
    rules.version: rules for rules in (CURRENT, _FORMAT_6, _FORMAT_5, _FORMAT_4, _FORMAT_3, _FORMAT_2, _FORMAT_1)
}


def rules_of(layout: Layout) -> Rules:
    return BY_VERSION[layout.rules]


def order_id(layout: Layout) -> int:
    """Return a number above 0 that identifies the order rules that a run keeps from its format.

    Format 3 began to stagger the lanes of a mixture. An earlier run does so too from its next change on, so this is not
    one of its `Rules`.
    """
    return 2 * layout.rules + layout.staggers


def layout_in_order(layout_of: Callable[[int], Layout], order: int) -> Layout:
    """Return a dataset's layout for a run with this `order_id`. `layout_of` builds it for a version of the rules."""
    version, staggers = divmod(order, 2)
    return layout_of(version) if staggers else _unstaggered(layout_of(version))


def _unstaggered(layout: Layout) -> Layout:
    """Return the layout for a run in which all lanes mix their sources in the same order."""
    mixtures = {
        key: mixture._replace(recipe=mixture.recipe._replace(staggered=False))
        for key, mixture in (layout.mixtures or {}).items()
    }
    sources = dict(layout.sources or {})
    for key, source in sources.items():
        recipes = {number: recipe._replace(staggered=False) for number, recipe in (source.recipes or {}).items()}
        sources[key] = source._replace(recipes=recipes or None)
    return layout._replace(sources=sources, mixtures=mixtures or None, staggers=False)
