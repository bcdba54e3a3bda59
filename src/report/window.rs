//! One step in detail: memory by tier and class, and what each large object is doing.

use std::ops::RangeInclusive;

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::Timeline;
use super::places::{Class, Places, Whereabouts, is_access};
use super::sites::SiteRows;
use crate::trace::{Action, Object};
use crate::{Bytes, Tier};

const COLUMNS: usize = 300;
const MOST_ROWS: usize = 200;

#[derive(Serialize)]
pub(super) struct Window {
    /// The step's number, from 1. `None` for what follows the last step, or for a trace that has none.
    step: Option<usize>,
    time: f64,
    kinds: [Class; Class::ALL.len()],
    /// For each time column, and for fast, slow and dropped: the bytes of each kind when their sum was
    /// highest.
    memory: Vec<[[u64; Class::ALL.len()]; 3]>,
    /// The number of objects that are alive in it.
    objects: usize,
    /// The objects that hold the most memory for the longest, oldest first.
    heat: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    site: String,
    kind: Class,
    bytes: Bytes,
    /// A [`Cell`]'s digit for each column.
    cells: String,
}

/// What an object is doing in one column. A later variant hides an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Cell {
    Absent,
    Dropped,
    Slow,
    Fast,
    Copied,
    Used,
    Spilled,
}

pub(super) struct Painter<'a> {
    timeline: &'a Timeline<'a>,
    events: RangeInclusive<usize>,
    window: Window,
    rows: FxHashMap<usize, Vec<Cell>>,
}

impl<'a> Painter<'a> {
    /// Picks the last whole step, unless the peak comes after it, as when a job runs out of memory.
    pub fn new(timeline: &'a Timeline<'a>) -> Self {
        let (trace, steps) = (timeline.trace, timeline.step_ends.len());
        let (step, first, last) = match timeline.step_ends.last() {
            Some(&end) if timeline.peak < end => (Some(steps), timeline.start(steps - 1), end),
            _ => (None, timeline.start(steps), trace.events.len().saturating_sub(1)),
        };
        let weigh = |(index, object): (usize, &Object)| {
            let (from, to) = (object.born.max(first), object.died.unwrap_or(last).min(last));
            let weight = || object.size.0 as f64 * (timeline.time(to) - timeline.time(from));
            (from <= to).then(|| (weight(), index))
        };
        let mut alive: Vec<_> = trace.objects.iter().enumerate().filter_map(weigh).collect();
        alive.sort_by(|a, b| b.0.total_cmp(&a.0));
        let window = Window {
            step,
            time: timeline.time(last) - timeline.time(first),
            kinds: Class::ALL,
            memory: Vec::new(),
            objects: alive.len(),
            heat: Vec::new(),
        };
        let rows = alive.iter().take(MOST_ROWS).map(|&(_, index)| (index, Vec::new())).collect();
        Self { timeline, events: first..=last, window, rows }
    }

    /// Called before an event. Fills the columns up to the event's own with the current state.
    pub fn advance(&mut self, event: usize, places: &Places<'_>) {
        if !self.events.contains(&event) {
            return;
        }
        let since = self.timeline.time(event) - self.timeline.time(*self.events.start());
        let column = ((since / self.window.time * COLUMNS as f64) as usize).min(COLUMNS - 1);
        while self.window.memory.len() <= column {
            self.window.memory.push(places.bytes);
            for (&object, cells) in &mut self.rows {
                cells.push(match places.of(object) {
                    None => Cell::Absent,
                    Some(Whereabouts::Dropped) => Cell::Dropped,
                    Some(Whereabouts::Slow) => Cell::Slow,
                    Some(Whereabouts::Fast) => Cell::Fast,
                });
            }
        }
    }

    /// Called after an event, to add its effect to the current column.
    pub fn paint(&mut self, index: usize, places: &Places<'_>) {
        let Some(column) = self.window.memory.last_mut().filter(|_| self.events.contains(&index))
        else {
            return;
        };
        for (most, now) in column.iter_mut().zip(places.bytes) {
            if now.iter().sum::<u64>() > most.iter().sum() {
                *most = now;
            }
        }
        let event = self.timeline.trace.events[index];
        let row = event.object.and_then(|object| self.rows.get_mut(&(object as usize)));
        if let Some(cell) = row.and_then(|cells| cells.last_mut()) {
            *cell = (*cell).max(match event.action {
                Action::Allocate(Tier::Slow) | Action::UseInHost => Cell::Spilled,
                Action::Allocate(_) => Cell::Used,
                Action::Copy(_) => Cell::Copied,
                action if is_access(action) => Cell::Used,
                _ => Cell::Absent,
            });
        }
    }

    pub fn finish(self, classes: &[Class], sites: &SiteRows) -> Window {
        let mut rows: Vec<_> = self.rows.into_iter().collect();
        rows.sort_by_key(|row| row.0);
        let row = |(object, cells): (usize, Vec<Cell>)| Row {
            site: sites.name_of(object).into(),
            kind: classes[object],
            bytes: self.timeline.trace.objects[object].size,
            cells: cells.into_iter().map(|cell| char::from(b'0' + cell as u8)).collect(),
        };
        Window { heat: rows.into_iter().map(row).collect(), ..self.window }
    }
}
