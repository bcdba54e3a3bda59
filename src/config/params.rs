//! One TOML table, read key by key, with errors that name the file and the line.

use std::sync::Arc;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::Size;
use crate::{Error, Result};

/// A table of settings. A key that nobody asks for is reported as a misspelling.
#[derive(Clone, Debug, Default)]
pub struct Params {
    file: Arc<str>,
    /// The dotted name of this table; empty at the top level.
    path: String,
    /// The line that the table starts on.
    line: usize,
    entries: Vec<Entry>,
    asked: Vec<String>,
}

#[derive(Clone, Debug)]
struct Entry {
    key: String,
    line: usize,
    value: Value,
}

#[derive(Clone, Debug)]
enum Value {
    Text(String),
    Number(f64),
    Flag(bool),
    Table(Params),
    List(Vec<Value>),
    Other,
}

impl Value {
    fn table(&self) -> Option<Params> {
        if let Self::Table(table) = self { Some(table.clone()) } else { None }
    }
}

impl Params {
    pub(crate) fn parse(text: &str, file: &str) -> Result<Self> {
        let line_ends: Vec<usize> = text.match_indices('\n').map(|(at, _)| at).collect();
        let line_of = |offset: usize| line_ends.partition_point(|&end| end < offset) + 1;
        let table = DeTable::parse(text).map_err(|error| {
            if line_ends.is_empty() && text.contains('\r') {
                let problem = "its lines end in carriage returns alone, which is not TOML";
                return Error::Config(format!(
                    "{file}: {problem}; save it with LF or CRLF line ends"
                ));
            }
            let line = line_of(error.span().map_or(0, |span| span.start));
            let source = text.lines().nth(line - 1).unwrap_or_default().trim();
            Error::Config(format!("{file}:{line}: {} in {source:?}", error.message()))
        })?;
        Ok(Self { file: file.into(), ..Self::default() }.with_entries(table.get_ref(), &line_of))
    }

    fn with_entries(mut self, table: &DeTable<'_>, line_of: &dyn Fn(usize) -> usize) -> Self {
        for (key, value) in table {
            let (value, line) =
                (self.convert(key.get_ref(), value, line_of), line_of(key.span().start));
            self.entries.push(Entry { key: key.get_ref().to_string(), line, value });
        }
        self.entries.sort_by_key(|entry| entry.line);
        self
    }

    fn convert(
        &self,
        key: &str,
        value: &Spanned<DeValue<'_>>,
        line_of: &dyn Fn(usize) -> usize,
    ) -> Value {
        match value.get_ref() {
            DeValue::String(text) => Value::Text(text.to_string()),
            DeValue::Boolean(flag) => Value::Flag(*flag),
            DeValue::Integer(number) => i64::from_str_radix(number.as_str(), number.radix())
                .map_or(Value::Other, |number| Value::Number(number as f64)),
            DeValue::Float(number) => number.as_str().parse().map_or(Value::Other, Value::Number),
            DeValue::Array(items) => {
                Value::List(items.iter().map(|item| self.convert(key, item, line_of)).collect())
            }
            DeValue::Table(table) => {
                let (file, path, line) =
                    (self.file.clone(), self.dotted(key), line_of(value.span().start));
                Value::Table(
                    Self { file, path, line, ..Self::default() }.with_entries(table, line_of),
                )
            }
            DeValue::Datetime(_) => Value::Other,
        }
    }

    /// The size under `key`: a string like `"24GiB"` or `"80%"`, or a number of bytes.
    pub fn size(&mut self, key: &str) -> Result<Option<Size>> {
        let text = self.get(key, "a size, like \"24GiB\"", |value| match value {
            Value::Text(text) => Some(text.clone()),
            Value::Number(number) => Some(number.to_string()),
            _ => None,
        })?;
        text.map(|text| text.parse().map_err(|error| self.invalid(key, error))).transpose()
    }

    /// The number under `key`.
    pub fn number(&mut self, key: &str) -> Result<Option<f64>> {
        self.get(key, "a number", |value| match value {
            Value::Number(number) if number.is_finite() => Some(*number),
            _ => None,
        })
    }

    /// The number, or the list of numbers, under `key`.
    pub(crate) fn numbers(&mut self, key: &str) -> Result<Option<Vec<f64>>> {
        let number = |value: &Value| if let Value::Number(n) = value { Some(*n) } else { None };
        self.get(key, "a list of numbers, like [0, 1]", |value| match value {
            Value::List(items) => items.iter().map(number).collect(),
            value => number(value).map(|number| vec![number]),
        })
    }

    pub(crate) fn texts(&mut self, key: &str) -> Result<Option<Vec<String>>> {
        let text =
            |value: &Value| if let Value::Text(it) = value { Some(it.clone()) } else { None };
        self.get(key, "a list of strings in quotes", |value| match value {
            Value::List(items) => items.iter().map(text).collect(),
            value => text(value).map(|text| vec![text]),
        })
    }

    /// The boolean under `key`.
    pub fn flag(&mut self, key: &str) -> Result<Option<bool>> {
        self.get(key, "true or false", |value| match value {
            Value::Flag(flag) => Some(*flag),
            _ => None,
        })
    }

    /// The string under `key`.
    pub fn text(&mut self, key: &str) -> Result<Option<String>> {
        self.get(key, "a string in quotes", |value| match value {
            Value::Text(text) => Some(text.clone()),
            _ => None,
        })
    }

    /// An error about the value of `key`, with its file and line.
    pub fn invalid(&self, key: &str, problem: impl std::fmt::Display) -> Error {
        Error::Config(format!("{}: {problem}", self.locate(key)))
    }

    /// The table under `key`; empty if there is none.
    pub(crate) fn table(&mut self, key: &str) -> Result<Self> {
        let expected = format!("a table: [{}]", self.dotted(key));
        Ok(self.get(key, &expected, Value::table)?.unwrap_or_default())
    }

    /// The list of tables under `key`.
    pub(crate) fn tables(&mut self, key: &str) -> Result<Vec<Self>> {
        let expected = format!("a list of tables: [[{}]]", self.dotted(key));
        let tables = self.get(key, &expected, |value| match value {
            Value::List(items) => items.iter().map(Value::table).collect(),
            _ => None,
        })?;
        Ok(tables.unwrap_or_default())
    }

    /// Where this table starts, as `file:line`.
    pub(crate) fn origin(&self) -> String {
        format!("{}:{}", self.file, self.line)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Where `key` stands, as `file:line: table.key`.
    pub(crate) fn locate(&self, key: &str) -> String {
        match self.entry(key) {
            Some(entry) => format!("{}:{}: {}", self.file, entry.line, self.dotted(key)),
            None if self.line > 0 => format!("{}: {}", self.origin(), self.dotted(key)),
            None => self.dotted(key),
        }
    }

    /// Refuses the first key that nobody asked for.
    pub(crate) fn finish(self) -> Result<()> {
        match self.entries.iter().find(|entry| !self.asked.contains(&entry.key)) {
            Some(entry) => Err(self.invalid(&entry.key, unknown("key", &entry.key, &self.asked))),
            None => Ok(()),
        }
    }

    fn get<T>(
        &mut self,
        key: &str,
        expected: &str,
        read: impl Fn(&Value) -> Option<T>,
    ) -> Result<Option<T>> {
        self.asked.push(key.to_owned());
        let wrong = || self.invalid(key, format!("expected {expected}"));
        self.entry(key).map(|entry| read(&entry.value).ok_or_else(wrong)).transpose()
    }

    fn entry(&self, key: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.key == key)
    }

    fn dotted(&self, key: &str) -> String {
        if self.path.is_empty() { key.to_owned() } else { format!("{}.{key}", self.path) }
    }
}

/// Says that `name` is not one of `valid`, and which of them is nearest.
pub(crate) fn unknown(kind: &str, name: &str, valid: &[impl AsRef<str>]) -> String {
    let valid: Vec<&str> = valid.iter().map(AsRef::as_ref).collect();
    let typed = name.to_lowercase();
    let likeness = |candidate: &str| strsim::jaro_winkler(&typed, candidate);
    match valid.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(nearest) => format!(
            "unknown {kind} {name:?}; the nearest is {nearest:?} (valid: {})",
            valid.join(", ")
        ),
        None => format!("unknown {kind} {name:?}; this table takes none"),
    }
}
