//! A reader for pickles of plain data. It has no way to call anything.
//!
//! Containers live in one arena and values refer to them, so sharing costs nothing, and nothing
//! recurses however the data is nested. A snapshot names each frame thousands of times.

use std::collections::TryReserveError;

use rustc_hash::FxHashMap;

use crate::trace::Damage;
use crate::trace::builder::Built;

/// The most containers that may be unfinished at once.
const DEEPEST: usize = 64;
/// Keys after this many are not looked at.
const MOST_KEYS: usize = 64;
/// The most values in a pickle, which bounds the memory that it can take.
const MOST_VALUES: usize = 1 << 27;
/// Beyond `FEW_VALUES`, a pickle must have this many bytes for each value. Empty containers and items of
/// one byte would otherwise take a hundred times their file's size.
const LEAST_BYTES: usize = 2;
const FEW_VALUES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Value {
    Int(i64),
    /// A string, by its offset and length.
    Text(u32, u32),
    /// A list, a tuple or a set.
    List(u32),
    /// A dictionary, whose items are keys and values in turn.
    Dict(u32),
    /// Data that no importer needs.
    Other,
}

pub(super) struct Pickle<'a> {
    bytes: &'a [u8],
    /// Each container's offset and items.
    containers: Vec<(usize, Vec<Value>)>,
    pub root: Value,
}

impl<'a> Pickle<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Damage> {
        let pickle = Self { bytes, containers: Vec::new(), root: Value::Other };
        let (at, stack, marks, memo, values) = Default::default();
        let mut machine = Machine { pickle, at, stack, marks, memo, values };
        loop {
            let at = machine.at;
            if machine.step().map_err(|problem| Damage::Offset(at, problem))? {
                return Ok(machine.pickle);
            }
        }
    }

    pub fn get(&self, dict: Value, key: &str) -> Option<Value> {
        let Value::Dict(index) = dict else { return None };
        let mut pairs = self.containers[index as usize].1.as_chunks().0.iter().take(MOST_KEYS);
        pairs.find(|[name, _]| self.raw(*name) == Some(key.as_bytes())).map(|[_, value]| *value)
    }

    pub fn list(&self, dict: Value, key: &str) -> Option<&[Value]> {
        self.items(self.get(dict, key)?)
    }

    pub fn items(&self, list: Value) -> Option<&[Value]> {
        let Value::List(index) = list else { return None };
        Some(&self.containers[index as usize].1)
    }

    /// At most the first `limit` bytes of a string.
    pub fn text(&self, dict: Value, key: &str, limit: usize) -> Option<&'a str> {
        let raw = self.raw(self.get(dict, key)?)?;
        Some(raw[..raw.len().min(limit)].utf8_chunks().next().map_or("", |chunk| chunk.valid()))
    }

    pub fn int(&self, dict: Value, key: &str) -> Option<i64> {
        if let Value::Int(number) = self.get(dict, key)? { Some(number) } else { None }
    }

    /// Where a container starts in the file.
    pub fn offset(&self, value: Value) -> usize {
        let (Value::List(index) | Value::Dict(index)) = value else { return 0 };
        self.containers[index as usize].0
    }

    fn raw(&self, value: Value) -> Option<&'a [u8]> {
        let Value::Text(start, len) = value else { return None };
        self.bytes.get(start as usize..start as usize + len as usize)
    }
}

fn no_room(_: TryReserveError) -> String {
    "there is not enough memory to read the snapshot".into()
}

struct Machine<'a> {
    pickle: Pickle<'a>,
    at: usize,
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: FxHashMap<u32, Value>,
    values: usize,
}

impl<'a> Machine<'a> {
    /// Runs one instruction, and says whether it was the last.
    fn step(&mut self) -> Built<bool> {
        match self.number(1)? as u8 {
            b'.' => return self.top().map(|root| self.pickle.root = root).map(|()| true),
            0x80 => _ = self.take(1)?, // The protocol.
            0x95 => _ = self.take(8)?, // A frame's length.
            b'(' if self.marks.len() == DEEPEST => {
                return Err(format!("the pickle is nested more than {DEEPEST} deep"));
            }
            b'(' => self.marks.push(self.stack.len()),
            b'N' | 0x88 | 0x89 => self.push(Value::Other)?,
            b'G' => self.take(8).and_then(|_| self.push(Value::Other))?,
            b'K' => self.number(1).and_then(|n| self.push(Value::Int(n as i64)))?,
            b'M' => self.number(2).and_then(|n| self.push(Value::Int(n as i64)))?,
            b'J' => self.signed(4)?,
            0x8a => self.number(1).and_then(|len| self.signed(len))?,
            0x8b => self.number(4).and_then(|len| self.signed(len))?,
            0x8c | b'C' | b'U' => self.text(1)?,
            b'X' | b'B' | b'T' => self.text(4)?,
            0x8d | 0x8e | 0x96 => self.text(8)?,
            b'}' => self.gather(Value::Dict, self.stack.len())?,
            b']' | b')' | 0x8f => self.gather(Value::List, self.stack.len())?,
            op @ 0x85..=0x87 => self.last(op - 0x84).and_then(|at| self.gather(Value::List, at))?,
            b't' | b'l' | 0x91 => self.mark().and_then(|at| self.gather(Value::List, at))?,
            b'd' => self.mark().and_then(|at| self.gather(Value::Dict, at))?,
            b'a' => self.last(1).and_then(|at| self.extend(at, false))?,
            b's' => self.last(2).and_then(|at| self.extend(at, true))?,
            b'e' | 0x90 => self.mark().and_then(|at| self.extend(at, false))?,
            b'u' => self.mark().and_then(|at| self.extend(at, true))?,
            b'0' => self.last(1).map(|at| self.stack.truncate(at))?,
            b'1' => self.mark().map(|at| self.stack.truncate(at))?,
            0x94 => self.remember(self.memo.len() as u64)?,
            b'q' => self.number(1).and_then(|key| self.remember(key))?,
            b'r' => self.number(4).and_then(|key| self.remember(key))?,
            b'h' => self.recall(1)?,
            b'j' => self.recall(4)?,
            b'c' | b'R' | b'b' | b'i' | b'o' | b'P' | b'Q' | 0x81..=0x84 | 0x92 | 0x93 => {
                return Err("the pickle would call code, which no memory snapshot does".into());
            }
            op => {
                return Err(format!("the pickle is damaged: {op:#04x} is no instruction for data"));
            }
        }
        Ok(false)
    }

    fn take(&mut self, len: u64) -> Built<&'a [u8]> {
        let rest = &self.pickle.bytes[self.at..];
        let taken = rest.get(..len as usize).ok_or("the pickle is cut short")?;
        self.at += taken.len();
        Ok(taken)
    }

    fn number(&mut self, len: u64) -> Built<u64> {
        Ok(self.take(len)?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn signed(&mut self, len: u64) -> Built {
        let bits = self.number(len)? as i64;
        self.push(match len {
            1..8 => Value::Int(bits << (64 - 8 * len) >> (64 - 8 * len)),
            // An address with its top bit set takes nine bytes.
            0 | 8 | 9 => Value::Int(bits),
            _ => Value::Other,
        })
    }

    fn text(&mut self, width: u64) -> Built {
        let (len, start) = (self.number(width)?, self.at);
        self.take(len)?;
        self.push(Value::Text(start as u32, len as u32))
    }

    fn push(&mut self, value: Value) -> Built {
        self.stack.try_reserve(1).map_err(no_room)?;
        self.stack.push(value);
        self.count(1)
    }

    fn count(&mut self, values: usize) -> Built {
        self.values += values;
        if self.values > MOST_VALUES {
            return Err(format!("a snapshot has at most {MOST_VALUES} values"));
        }
        if self.values > FEW_VALUES + self.at / LEAST_BYTES {
            return Err("the pickle is a mass of tiny values, so it is no memory snapshot".into());
        }
        Ok(())
    }

    fn top(&self) -> Built<Value> {
        Ok(self.stack[self.last(1)?])
    }

    /// Where the last `count` values start.
    fn last(&self, count: u8) -> Built<usize> {
        let start = self.stack.len().checked_sub(count.into());
        let start = start.filter(|start| self.marks.last().is_none_or(|mark| start >= mark));
        start.ok_or_else(|| "the pickle is damaged: a value is missing".into())
    }

    fn mark(&mut self) -> Built<usize> {
        self.marks.pop().ok_or_else(|| "the pickle is damaged: a mark is missing".into())
    }

    fn gather(&mut self, kind: fn(u32) -> Value, from: usize) -> Built {
        let index = self.pickle.containers.len() as u32;
        self.pickle.containers.try_reserve(1).map_err(no_room)?;
        self.pickle.containers.push((self.at - 1, self.stack.split_off(from)));
        self.count(2).and_then(|()| self.push(kind(index)))
    }

    fn extend(&mut self, from: usize, is_dict: bool) -> Built {
        let index = match from.checked_sub(1).map(|below| self.stack[below]) {
            Some(Value::Dict(index)) if is_dict && (self.stack.len() - from).is_multiple_of(2) => {
                index
            }
            Some(Value::List(index)) if !is_dict => index,
            _ => return Err("the pickle is damaged: items have no container".into()),
        };
        let items = &mut self.pickle.containers[index as usize].1;
        items.try_reserve(self.stack.len() - from).map_err(no_room)?;
        items.extend(self.stack.drain(from..));
        Ok(())
    }

    fn remember(&mut self, key: u64) -> Built {
        self.memo.try_reserve(1).map_err(no_room)?;
        self.memo.insert(key as u32, self.top()?);
        self.count(1)
    }

    fn recall(&mut self, width: u64) -> Built {
        let key = self.number(width)? as u32;
        self.push(*self.memo.get(&key).ok_or("the pickle is damaged: it refers to no value")?)
    }
}
