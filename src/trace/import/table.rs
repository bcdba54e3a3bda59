//! CSV, as programs write it and as spreadsheets save it.

use std::io::Read;

use csv::{ByteRecord, ReaderBuilder};

use super::quoted;
use crate::Bytes;
use crate::trace::Damage;
use crate::trace::builder::Built;

/// The header has to be within this many bytes of the start.
const LONGEST_PREAMBLE: usize = 16 << 10;

/// The longest row allowed, since each of its cells takes memory, even an empty one.
const LONGEST_ROW: Bytes = Bytes::mib(1);

/// The names that a column goes by, and whether it has to be there.
pub(super) type Column = (&'static [&'static str], bool);

pub(super) struct Table<'a, const N: usize> {
    text: &'a str,
    /// The offset of the header.
    start: usize,
    delimiter: u8,
    names: [&'static str; N],
    positions: [Option<usize>; N],
    width: usize,
}

/// A cell of a known column. It is empty if the table has no such column.
#[derive(Clone, Copy)]
pub(super) struct Cell<'a> {
    pub text: &'a str,
    column: &'static str,
    has_decimal_comma: bool,
}

impl<'a, const N: usize> Table<'a, N> {
    /// Looks for a header with these columns, in any case and order, below any title.
    pub fn find(text: &'a str, columns: [Column; N]) -> Result<Option<Self>, Damage> {
        let mut start = 0;
        for line in text.split_inclusive(['\n', '\r']) {
            if start + line.len() > LONGEST_PREAMBLE {
                break;
            }
            for delimiter in *b",;\t|" {
                let header: Vec<String> = line.split(delimiter as char).map(plain).collect();
                let places = |&(names, _): &Column| -> Vec<usize> {
                    (0..header.len()).filter(|&at| names.contains(&&*header[at])).collect()
                };
                let places = columns.each_ref().map(places);
                if columns.iter().zip(&places).any(|(column, at)| column.1 && at.is_empty()) {
                    continue;
                }
                let names = columns.map(|(names, _)| names[0]);
                if let Some(twice) = places.iter().position(|at| at.len() > 1) {
                    let problem = format!("two columns stand for {:?}; remove one", names[twice]);
                    return Err(Damage::Line(line_at(text, start), problem));
                }
                let positions = places.map(|at| at.first().copied());
                return Ok(Some(Self {
                    text,
                    start,
                    delimiter,
                    names,
                    positions,
                    width: header.len(),
                }));
            }
            start += line.len();
        }
        Ok(None)
    }

    /// Shows `visit` each row that is not blank, with its offset for [`damage`](Self::damage).
    pub fn rows(&self, mut visit: impl FnMut([Cell<'_>; N], usize) -> Built) -> Result<(), Damage> {
        let body = self.text.as_bytes()[self.start..].take(LONGEST_ROW.0);
        let mut options = ReaderBuilder::new();
        let mut reader = options.delimiter(self.delimiter).flexible(true).from_reader(body);
        let mut record = ByteRecord::new();
        // Reading from memory, with rows of any length, can't fail.
        while reader.read_byte_record(&mut record).unwrap_or(false) {
            let offset = self.start + record.position().map_or(0, |at| at.byte() as usize);
            if reader.get_ref().limit() == 0 {
                return Err(self.damage(offset, format!("a row is at most {LONGEST_ROW}")));
            }
            reader.get_mut().set_limit(LONGEST_ROW.0);
            let text = |at: usize| {
                record.get(at).and_then(|cell| std::str::from_utf8(cell).ok()).unwrap_or("").trim()
            };
            let cells: [Cell<'_>; N] = std::array::from_fn(|index| Cell {
                text: self.positions[index].map_or("", text),
                column: self.names[index],
                has_decimal_comma: self.delimiter == b';',
            });
            let is_blank = || (0..record.len()).all(|at| text(at).is_empty());
            // A spreadsheet's errors, such as `#N/A`, start with `#` too.
            let is_comment =
                text(0).starts_with("# ") || (record.len() == 1 && text(0).starts_with('#'));
            let is_header = |cell: &Cell<'_>| cell.text.eq_ignore_ascii_case(cell.column);
            if is_blank() || is_comment || cells.iter().filter(|it| is_header(it)).count() > 1 {
                continue;
            }
            if (self.width..record.len()).any(|at| !text(at).is_empty()) {
                let problem = format!("the row has more cells than the header's {}", self.width);
                return Err(self.damage(offset, problem));
            }
            visit(cells, offset).map_err(|problem| self.damage(offset, problem))?;
        }
        match reader.get_ref().get_ref().len() {
            0 => Ok(()),
            _ => {
                let offset = self.start + reader.position().byte() as usize;
                Err(self.damage(
                    offset,
                    format!("at most {LONGEST_ROW} of lines in a row may be empty"),
                ))
            }
        }
    }

    pub fn damage(&self, offset: usize, problem: String) -> Damage {
        // A row's offset may point at the line ends before it, so skip those.
        let ends = self.text.as_bytes()[offset..].iter().take_while(|byte| b"\r\n".contains(byte));
        Damage::Line(line_at(self.text, offset + ends.count()), problem)
    }
}

impl Cell<'_> {
    /// A whole number, maybe with its digits in groups or with zeros after the decimal sign.
    pub fn whole(self) -> Built<u64> {
        self.text.parse().ok().or_else(|| self.formatted()).ok_or_else(|| {
            self.problem(if self.text.contains(['E', 'e']) && self.text.parse::<f64>().is_ok() {
                "a number with all its digits; a spreadsheet rounds those that it shows like this"
            } else {
                "a whole number, not below 0"
            })
        })
    }

    pub fn problem(self, expected: &str) -> String {
        format!("{} is {}; expected {expected}", self.column, quoted(self.text))
    }

    fn formatted(self) -> Option<u64> {
        let (decimal, group) = if self.has_decimal_comma { (',', '.') } else { ('.', ',') };
        // Strip one or two zeros after a separator as decimals. Three zeros could be a group of thousands.
        let zeros = ["0", "00"]
            .iter()
            .find_map(|zeros| self.text.strip_suffix(zeros)?.strip_suffix([decimal, group]));
        let mut groups = zeros
            .unwrap_or(self.text)
            .split([group, ' ', '\u{a0}', '\u{202f}', '\'', '\u{2019}', '_']);
        let mut digits = groups.next()?.to_owned();
        let first = digits.len();
        for group in groups {
            if group.len() != 3 || !(1..=3).contains(&first) || digits.starts_with('0') {
                return None;
            }
            digits += group;
        }
        digits.parse().ok()
    }
}

fn plain(name: &str) -> String {
    name.trim_matches(|c: char| c.is_whitespace() || "\"'#".contains(c)).to_lowercase()
}

fn line_at(text: &str, offset: usize) -> usize {
    let before = &text.as_bytes()[..offset];
    let count = |end| before.iter().filter(|&&byte| byte == end).count();
    1 + count(b'\n').max(count(b'\r'))
}
