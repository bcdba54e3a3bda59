//! halomem's own trace format, version 1.
//!
//! The bytes `halomem trace\n\0` and a version byte come first, and then records. A record is a tag,
//! a length of at most 65536, and that many bytes of fields. Numbers are unsigned LEB128, and a text
//! is a length and UTF-8. A reader skips the tags that it doesn't know, and the fields after those
//! that it knows, so both can be added within a version.
//!
//! | Tag | Record | Fields |
//! |---|---|---|
//! | 1 | run | hardware, fast tier's name, policy, budget, granularity, Unix time in ns |
//! | 2, 3 | site, frame | Its name. Each kind is numbered from 0. |
//! | 4 | stack | A count, then frames, innermost first. Numbered from 0. |
//! | 5 | totals | ns, fast reserved, slow reserved, remaps, stalls, and the ns stalled, writing back and fetching |
//! | 6 | check | The XXH3-64 of all bytes since the last check, in 8 bytes, little-endian |
//! | 7 | end | The magic bytes again |
//! | 8 | forecast | The report's `trace.simulated`, as JSON |
//!
//! Tags from 32 on are events. Each starts with the ns since the last event, its object, and its
//! stream. The object is counted back: 1 is the latest allocation. A tier is 0 for fast and 1 for
//! slow.
//!
//! | Tag | Event, and its further fields |
//! |---|---|
//! | 32 | allocate: tier, size, stack, 1 if predicted permanent |
//! | 33 to 38 | free; record stream; save: site; unsave; park; fetch |
//! | 39 | bind: kind (activation, parameter, gradient, state), site |
//! | 40 | pin: tier |
//! | 41 | use, at the next switch point: 1 if it writes |
//! | 42 to 46 | switch point; settle; step; end of an idle pass; trim: tier |
//! | 47 to 49 | copy: the tier copied to; evict; spill: bytes |
//! | 50 to 52 | bind, with no kind, for an owner that lets allocations evict; unbind; end of the last switch point's uses |
//! | 53 to 55 | use in host memory; describe: site; describe: kind, site |
//! | 56 | a forward follows a backward, while the pass still has saved objects |

use super::Action;
use crate::{Bytes, Kind, SiteId, Tier};

pub(super) const MAGIC: &[u8] = b"halomem trace\n\0";
pub(super) const VERSION: u8 = 1;
pub(super) const LONGEST_RECORD: u64 = 1 << 16;

// The tags of records that are no event.
pub(super) const RUN: u64 = 1;
pub(super) const SITE: u64 = 2;
pub(super) const FRAME: u64 = 3;
pub(super) const STACK: u64 = 4;
pub(super) const TOTALS: u64 = 5;
/// The XXH3 hash of all bytes since the last such record.
pub(super) const CHECK: u64 = 6;
/// The last record of a run that ended in order. It holds [`MAGIC`].
pub(super) const END: u64 = 7;
/// The forecast for other budgets, in JSON.
pub(super) const CURVE: u64 = 8;
/// A record with this tag or a higher one is an event. It starts with its time, its object and its stream,
/// so a reader can advance its clock even for an event that it doesn't know.
pub(super) const FIRST_EVENT: u64 = 32;

const KINDS: [Kind; 4] = [Kind::Activation, Kind::Parameter, Kind::Gradient, Kind::State];
const TIERS: [Tier; 2] = [Tier::Fast, Tier::Slow];

pub(super) fn is_ours(bytes: &[u8]) -> bool {
    bytes.starts_with(MAGIC)
}

/// Appends a number in LEB128.
pub(super) fn put(out: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

pub(super) fn put_text(out: &mut Vec<u8>, text: &str) {
    let text = super::stacks::shortened(text);
    put(out, text.len() as u64);
    out.extend_from_slice(text.as_bytes());
}

/// The unread bytes of a record or a file. Each method gives `None` if too few are left.
pub(super) struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn number(&mut self) -> Option<u64> {
        let mut number = 0;
        for (index, &byte) in self.0.iter().take(10).enumerate() {
            number |= u64::from(byte & 0x7f) << (7 * index);
            if byte < 0x80 {
                self.0 = &self.0[index + 1..];
                return Some(number);
            }
        }
        None
    }

    pub fn small<T: TryFrom<u64>>(&mut self) -> Option<T> {
        self.number()?.try_into().ok()
    }

    pub fn bytes(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    pub fn text(&mut self) -> Option<&'a str> {
        let len = self.small()?;
        std::str::from_utf8(self.bytes(len)?).ok()
    }

    fn one_of<T: Copy>(&mut self, values: &[T]) -> Option<T> {
        values.get(self.small::<usize>()?).copied()
    }
}

/// Appends an action's own fields, and returns its tag.
pub(super) fn encode(action: Action, out: &mut Vec<u8>) -> u64 {
    let slow = |tier| u64::from(tier != Tier::Fast);
    let number = |kind| KINDS.iter().position(|&known| known == kind).unwrap_or(0) as u64;
    let (index, fields): (u64, &[u64]) = match action {
        Action::Allocate(tier) => (0, &[slow(tier)]),
        Action::Free => (1, &[]),
        Action::RecordStream => (2, &[]),
        Action::Save(site) => (3, &[site.0.into()]),
        Action::Unsave => (4, &[]),
        Action::Park => (5, &[]),
        Action::Fetch => (6, &[]),
        Action::Bind(kind, site) => (7, &[number(kind), site.0.into()]),
        Action::Pin(tier) => (8, &[slow(tier)]),
        Action::Use { writes } => (9, &[writes.into()]),
        Action::Switch => (10, &[]),
        Action::Settle => (11, &[]),
        Action::Step => (12, &[]),
        Action::EndIdlePass => (13, &[]),
        Action::Trim(tier) => (14, &[slow(tier)]),
        Action::Copy(tier) => (15, &[slow(tier)]),
        Action::Evict => (16, &[]),
        Action::Spill(bytes) => (17, &[bytes.0]),
        Action::Enlist => (18, &[]),
        Action::Unbind => (19, &[]),
        Action::EndUses => (20, &[]),
        Action::UseInHost => (21, &[]),
        Action::Describe(None, site) => (22, &[site.0.into()]),
        Action::Describe(Some(kind), site) => (23, &[number(kind), site.0.into()]),
        Action::Overlap => (24, &[]),
    };
    fields.iter().for_each(|&field| put(out, field));
    FIRST_EVENT + index
}

/// Reads an action. `None` if a field is missing or wrong, and `Some(None)` for an unknown tag.
pub(super) fn decode(tag: u64, fields: &mut Fields<'_>) -> Option<Option<Action>> {
    Some(Some(match tag - FIRST_EVENT {
        0 => Action::Allocate(fields.one_of(&TIERS)?),
        1 => Action::Free,
        2 => Action::RecordStream,
        3 => Action::Save(SiteId(fields.small()?)),
        4 => Action::Unsave,
        5 => Action::Park,
        6 => Action::Fetch,
        7 => Action::Bind(fields.one_of(&KINDS)?, SiteId(fields.small()?)),
        8 => Action::Pin(fields.one_of(&TIERS)?),
        9 => Action::Use { writes: fields.number()? != 0 },
        10 => Action::Switch,
        11 => Action::Settle,
        12 => Action::Step,
        13 => Action::EndIdlePass,
        14 => Action::Trim(fields.one_of(&TIERS)?),
        15 => Action::Copy(fields.one_of(&TIERS)?),
        16 => Action::Evict,
        17 => Action::Spill(Bytes(fields.number()?)),
        18 => Action::Enlist,
        19 => Action::Unbind,
        20 => Action::EndUses,
        21 => Action::UseInHost,
        22 => Action::Describe(None, SiteId(fields.small()?)),
        23 => Action::Describe(Some(fields.one_of(&KINDS)?), SiteId(fields.small()?)),
        24 => Action::Overlap,
        _ => return Some(None),
    }))
}
