//! Objects, added up by where they come from and by their class.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::Timeline;
use super::places::{Cause, Class, TracedMove, is_access};
use crate::stats::recent::TENSORS_NAMED;
use crate::trace::{Event, Object, Trace};
use crate::{Bytes, SiteId};

const MOST_SITES: usize = 2000;
const LONGEST_NAME: usize = 160;

#[derive(Serialize)]
pub(super) struct Site {
    /// Empty for objects that have neither a site nor a stack.
    name: String,
    kind: Class,
    objects: u64,
    bytes_allocated: u128,
    bytes_at_peak: Bytes,
    accesses: u64,
    bytes_moved: u128,
    bytes_rebuilt: u128,
    bytes_spilled: u128,
    bytes_across_link: u128,
    /// An object that is never freed counts until the trace ends.
    mean_lifetime: f64,
    mispredicted: u64,
}

pub(super) struct SiteRows {
    rows: Vec<Site>,
    /// The index of each object's row.
    row_of: Vec<usize>,
}

impl SiteRows {
    pub fn new(timeline: &Timeline<'_>, classes: &[Class], permanence: &[Option<bool>]) -> Self {
        let trace = timeline.trace;
        let (mut rows, mut row_of) = (Vec::<Site>::new(), Vec::new());
        let (mut by_origin, mut by_name) = (FxHashMap::default(), FxHashMap::default());
        for ((object, &kind), truth) in trace.objects.iter().zip(classes).zip(permanence) {
            let origin = (site_of(object), object.stack, kind);
            let index = *by_origin.entry(origin).or_insert_with(|| {
                let name = name(trace, object);
                *by_name.entry((name, kind)).or_insert_with(|| {
                    rows.push(Site::new(name, kind));
                    rows.len() - 1
                })
            });
            row_of.push(index);
            let (row, end) = (&mut rows[index], object.died.unwrap_or(usize::MAX));
            row.objects += 1;
            row.bytes_allocated += u128::from(object.size.0);
            if (object.born..end).contains(&timeline.peak) {
                row.bytes_at_peak += object.size;
            }
            let lifetime = timeline.time(end) - timeline.time(object.born);
            row.mean_lifetime += (lifetime - row.mean_lifetime) / row.objects as f64;
            let judged = object.predicted_permanent.zip(*truth);
            row.mispredicted += u64::from(judged.is_some_and(|(said, truth)| said != truth));
        }
        Self { rows, row_of }
    }

    pub fn name_of(&self, object: usize) -> &str {
        &self.rows[self.row_of[object]].name
    }

    pub fn count(&mut self, event: &Event, moved: Option<TracedMove>) {
        if let Some(object) = event.object.filter(|_| is_access(event.action)) {
            self.rows[self.row_of[object as usize]].accesses += 1;
        }
        if let Some(TracedMove { cause, object: Some(object), size }) = moved {
            let row = &mut self.rows[self.row_of[object]];
            let total = match cause {
                Cause::Rebuilt => &mut row.bytes_rebuilt,
                Cause::SpilledNew | Cause::SpilledUse => &mut row.bytes_spilled,
                Cause::UsedInHost => &mut row.bytes_across_link,
                _ => &mut row.bytes_moved,
            };
            *total += u128::from(size.0);
        }
    }

    /// The names of the few rows that were worked on most in host memory.
    pub fn most_in_host(&self) -> Vec<String> {
        let in_host = |row: &Site| row.bytes_spilled.max(row.bytes_across_link);
        let mut rows: Vec<_> = self.rows.iter().filter(|row| in_host(row) > 0).collect();
        rows.sort_by_key(|row| Reverse(in_host(row)));
        rows.iter()
            .take(TENSORS_NAMED)
            .map(|row| row.name.clone())
            .filter(|it| !it.is_empty())
            .collect()
    }

    /// The rows that hold the most at the peak, and the number of the others.
    pub fn largest(mut self) -> (Vec<Site>, usize) {
        let left_out = self.rows.len().saturating_sub(MOST_SITES);
        self.rows.sort_by_key(|row| Reverse((row.bytes_at_peak, row.bytes_allocated)));
        self.rows.truncate(MOST_SITES);
        (self.rows, left_out)
    }
}

impl Site {
    fn new(name: &str, kind: Class) -> Self {
        Self {
            name: name.chars().take(LONGEST_NAME).collect(),
            kind,
            objects: 0,
            bytes_allocated: 0,
            bytes_at_peak: Bytes::ZERO,
            accesses: 0,
            bytes_moved: 0,
            bytes_rebuilt: 0,
            bytes_spilled: 0,
            bytes_across_link: 0,
            mean_lifetime: 0.0,
            mispredicted: 0,
        }
    }
}

fn site_of(object: &Object) -> Option<SiteId> {
    object.site.or(object.origin)
}

/// The name for an object: its site, or else its innermost line of Python, or else its innermost frame.
fn name<'a>(trace: &'a Trace, object: &Object) -> &'a str {
    let site = site_of(object).map(|site| trace.site_name(site));
    let frames = || trace.stacks.names(object.stack);
    let line = || frames().find(|frame| frame.contains(".py:"));
    site.or_else(line).or_else(|| frames().next()).unwrap_or_default()
}
