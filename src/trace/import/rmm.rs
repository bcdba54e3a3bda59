//! The log of RMM's `logging_resource_adaptor`, in the order of its rows.

use super::pointer;
use super::table::{Cell, Column, Table};
use crate::Bytes;
use crate::trace::builder::{Addresses, Builder, Built};
use crate::trace::stacks::StackId;
use crate::trace::{Damage, Trace};

pub(super) const COLUMNS: [Column; 5] = [
    (&["action"], true),
    (&["pointer"], true),
    (&["size"], true),
    (&["stream"], false),
    (&["time"], false),
];
const DAY: u64 = 86_400_000_000_000;

pub(super) fn read(table: Table<'_, 5>) -> Result<Trace, Damage> {
    let (mut builder, mut live, mut last_time) = (Builder::new("RMM log"), Addresses::new(), None);
    table.rows(|[action, address, size, stream, time], _| {
        if let Some(now) = time_of_day(time.text) {
            // The clock starts again at midnight, and threads' rows may be a little out of order.
            let passed = (now + DAY - last_time.unwrap_or(now)) % DAY;
            if passed < DAY / 2 {
                (builder.nanos, last_time) = (builder.nanos.saturating_add(passed), Some(now));
            }
        }
        let is = |name: &str| action.text.eq_ignore_ascii_case(name);
        if is("allocate failure") {
            return Ok(());
        }
        if !is("allocate") && !is("free") {
            return Err(action.problem("allocate, free or allocate failure"));
        }
        let stream = builder.stream(if stream.text.is_empty() { 0 } else { handle(stream)? })?;
        match (handle(address)?, Bytes(size.whole()?)) {
            (address, size) if is("allocate") => {
                live.allocate(&mut builder, address, size, StackId::default(), stream).map(drop)
            }
            (0, _) => Ok(()),
            (address, _) => live.free(&mut builder, address, stream),
        }
    })?;
    Ok(live.finish(builder))
}

fn handle(cell: Cell<'_>) -> Built<u64> {
    pointer(cell.text).ok_or_else(|| cell.problem("an address, like 0x7f141ba00000"))
}

/// Parses a time of day into nanoseconds. No result depends on it, so a time in another format is ignored.
fn time_of_day(text: &str) -> Option<u64> {
    let mut parts = text.splitn(3, ':');
    let [hours, minutes, seconds] = [(); 3].map(|()| parts.next()?.parse::<f64>().ok());
    Some((((hours? * 60.0 + minutes?) * 60.0 + seconds?) * 1e9) as u64 % DAY)
}
