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
