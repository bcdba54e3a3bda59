//! Umpire's JSON lines: the events of 2022.10 and later, and the replay files before that.

use std::borrow::Cow;

use serde::Deserialize;

use super::{pointer, quoted};
use crate::Bytes;
use crate::trace::builder::{Addresses, Builder, Built};
use crate::trace::stacks::{DEEPEST_STACK, StackId, Stacks};
use crate::trace::{Damage, Trace};

const LONGEST_LINE: Bytes = Bytes::mib(1);

/// The fields of both formats. Their values vary with the event, so they are read only on demand.
#[derive(Deserialize)]
struct Line<'a> {
    #[serde(borrow, alias = "event")]
    name: Option<Text<'a>>,
    timestamp: Option<f64>,
    #[serde(borrow)]
    numeric_args: Option<&'a serde_json::value::RawValue>,
    #[serde(borrow)]
    string_args: Option<&'a serde_json::value::RawValue>,
    #[serde(borrow)]
    payload: Option<&'a serde_json::value::RawValue>,
    #[serde(borrow)]
    result: Option<&'a serde_json::value::RawValue>,
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Default, Deserialize)]
struct Arguments<'a> {
    size: Option<u64>,
    #[serde(borrow)]
    allocator_ref: Option<Text<'a>>,
    #[serde(borrow, alias = "memory_ptr")]
    pointer: Option<Text<'a>>,
    #[serde(borrow)]
    backtrace_data: Option<Text<'a>>,
    #[serde(borrow)]
    ml_prediction: Option<Text<'a>>,
}

struct Importer {
    builder: Builder,
    live: Addresses<(u64, u64)>,
    /// A made-up stack for each allocator, numbered by appearance since addresses differ between runs.
    allocators: rustc_hash::FxHashMap<u64, StackId>,
    began: Option<f64>,
}

pub(super) fn read(text: &str) -> Result<Trace, Damage> {
    let (builder, live) = (Builder::new("Umpire"), Addresses::new());
    let mut importer = Importer { builder, live, allocators: Default::default(), began: None };
    let end = if text.contains('\n') { '\n' } else { '\r' };
    for (index, line) in text.split(end).map(str::trim).enumerate() {
        if !line.is_empty() && !line.starts_with('#') {
            importer.add(line).map_err(|problem| Damage::Line(index + 1, problem))?;
        }
    }
    Ok(importer.live.finish(importer.builder))
}

impl Importer {
    fn add(&mut self, line: &str) -> Built {
        if line.len() > LONGEST_LINE.usize() {
            return Err(format!("a line of an Umpire trace is at most {LONGEST_LINE}"));
        }
        let line: Line<'_> = from_json(line)?;
        let name = line.name.ok_or("this is no Umpire event: it has no \"name\" or \"event\"")?.0;
        if let Some(now) = line.timestamp {
            let nanos = (now - *self.began.get_or_insert(now)) as u64;
            self.builder.nanos = self.builder.nanos.max(nanos);
        }
        let allocates = matches!(&*name, "allocate" | "named_allocate");
        // The older format logs an allocation before it happens too, without its result.
        let is_early = allocates && line.payload.is_some() && line.result.is_none();
        if is_early || !(allocates || name == "deallocate") {
            return Ok(());
        }
        let [given, other] = [line.string_args.or(line.payload), line.numeric_args.or(line.result)]
            .map(|json| {
                json.map_or_else(|| Ok(Arguments::default()), |json| from_json(json.get()))
            });
        let (given, other) = (given?, other?);
        let address = |field: &str, text: Option<Text<'_>>| {
            let text = text.ok_or_else(|| format!("{name} has no {field}"))?.0;
            pointer(&text).ok_or_else(|| format!("the {field} {} is no address", quoted(&text)))
        };
        let allocator = address("allocator_ref", given.allocator_ref)?;
        let key = (allocator, address("pointer", given.pointer.or(other.pointer))?);
        if !allocates {
            return if key.1 == 0 { Ok(()) } else { self.live.free(&mut self.builder, key, 0) };
        }
        let size = Bytes(given.size.or(other.size).ok_or_else(|| format!("{name} has no size"))?);
        let (stacks, number) = (&mut self.builder.trace.stacks, self.allocators.len());
        let stack = match given.backtrace_data {
            Some(backtrace) => stack(stacks, &backtrace.0),
            None => {
                let named = || stack(stacks, &format!("allocator-{number}"));
                *self.allocators.entry(allocator).or_insert_with(named)
            }
        };
        let index = self.live.allocate(&mut self.builder, key, size, stack, 0)?;
        self.builder.object(index).predicted_permanent =
            given.ml_prediction.map(|class| class.0 == "perm");
        Ok(())
    }
}

fn from_json<'a, T: Deserialize<'a>>(json: &'a str) -> Built<T> {
    serde_json::from_str(json).map_err(|error| {
        let message = error.to_string();
        // Drop serde's line number, which is always 1 because each line is parsed alone.
        let cause: String =
            message.split(" at line ").next().unwrap_or("").chars().take(200).collect();
        format!("expected an Umpire event, one JSON object to a line: {}", cause.escape_debug())
    })
}

/// Parses a backtrace, one frame to a line, without the numbers and addresses that differ between runs.
fn stack(stacks: &mut Stacks, backtrace: &str) -> StackId {
    let is_stable = |word: &&str| {
        let word = word.trim_matches(['[', ']']);
        pointer(word).is_none()
    };
    let name = |line: &str| line.split_whitespace().filter(is_stable).collect::<Vec<_>>().join(" ");
    let lines = backtrace.lines().take(DEEPEST_STACK);
    let frames: Vec<_> = lines.map(|line| stacks.frame(&name(line))).collect();
    stacks.stack(&frames)
}
