//! Other programs' traces, told apart by their content.

mod lifetimes;
mod period;
mod pickle;
mod pytorch;
mod rmm;
mod table;
mod umpire;

use super::{Damage, Trace};
use crate::text;
use table::Table;

const FORMATS: &str = "halomem reads its own traces, PyTorch memory snapshots, Umpire replay \
    files, RMM logs (Action, Pointer, Size) and lifetimes CSV (lower, upper, size)";

pub(super) fn read(bytes: &[u8], device: Option<u32>) -> Result<Trace, Damage> {
    let packed = |how| Err(Damage::Offset(0, format!("this is {how}; {FORMATS}")));
    match bytes {
        [0x80, 2..=5, ..] => return pytorch::read(bytes, device).map(period::mark_steps),
        [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] | [0xfd, b'7', b'z', b'X', ..] => {
            return packed("a compressed file, which has to be unpacked first");
        }
        [b'P', b'K', 3, 4, ..] => return packed("a zip archive, a workbook or a checkpoint"),
        _ => {}
    }
    // Ignore invalid bytes: other encodings differ from UTF-8 only in text that no importer needs.
    let (text, _) = text::decode(bytes);
    let mut lines = text.split(['\n', '\r']).map(str::trim);
    match lines.find(|line| !line.is_empty() && !line.starts_with('#')) {
        None => Err(Damage::Line(1, "the file is empty".into())),
        Some(line) if line.starts_with('{') => umpire::read(&text).map(period::mark_steps),
        Some(_) => {
            if let Some(table) = Table::find(&text, rmm::COLUMNS)? {
                rmm::read(table).map(period::mark_steps)
            } else if let Some(table) = Table::find(&text, lifetimes::COLUMNS)? {
                lifetimes::read(table)
            } else {
                Err(Damage::Line(1, format!("the format is unknown; {FORMATS}")))
            }
        }
    }
}

/// A pointer or a handle, as C++ prints them.
fn pointer(text: &str) -> Option<u64> {
    match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None if text == "(nil)" => Some(0),
        None => text.parse().ok(),
    }
}

/// A piece of the input, short and harmless enough for a message.
fn quoted(text: &str) -> String {
    format!("{:?}", text.chars().take(40).collect::<String>())
}
