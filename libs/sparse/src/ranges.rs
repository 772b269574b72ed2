//! Sets of ranges.

use std::ops::Range;

/// Returns the fewest sorted ranges that cover all of `ranges`.
pub fn merge_ranges(ranges: impl IntoIterator<Item = Range<u64>>) -> Vec<Range<u64>> {
    let mut merged: Vec<_> = ranges.into_iter().filter(|range| !range.is_empty()).collect();
    merged.sort_by_key(|range| range.start);
    merged.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        if touches {
            last.end = last.end.max(next.end);
        }
        touches
    });
    merged
}

/// Returns the parts of the `sorted` ranges that lie in `within`.
pub fn overlaps(sorted: &[Range<u64>], within: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let first = sorted.partition_point(|range| range.end <= within.start);
    sorted[first..]
        .iter()
        .take_while(move |range| range.start < within.end)
        .map(move |range| range.start.max(within.start)..range.end.min(within.end))
}
