//! Reads halomem's own format, up to the last whole record.

use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64;

use super::builder::{Builder, Built};
use super::format::{self, Fields, LONGEST_RECORD, MAGIC, VERSION};
use super::stacks::{FrameId, StackId};
use super::{Action, Damage, Run, Totals, Trace};
use crate::Bytes;

pub(super) fn read(bytes: &[u8]) -> Result<Trace, Damage> {
    let mut reader =
        Reader { builder: Builder::new("halomem"), frames: vec![], stacks: vec![], unknown: 0 };
    match bytes.get(MAGIC.len()) {
        Some(&VERSION) | None => {}
        Some(version) => {
            let problem = format!(
                "the trace has version {version}, and this halomem reads {VERSION}; upgrade it"
            );
            return Err(Damage::Offset(MAGIC.len(), problem));
        }
    }
    let (mut at, mut checked, mut has_ended) = (bytes.len().min(MAGIC.len() + 1), 0, false);
    while let Some((tag, fields, next)) = record(bytes, at)? {
        if tag == format::CHECK {
            if Fields(fields).bytes(8) != Some(&xxh3_64(&bytes[checked..at]).to_le_bytes()) {
                let problem = format!("the {} bytes from here on are damaged", next - checked);
                return Err(Damage::Offset(checked, problem));
            }
            checked = next;
        }
        if tag == format::END && checked != at {
            return Err(Damage::Offset(
                checked,
                "the records from here on have no checksum".into(),
            ));
        }
        let malformed = || Err(format!("a record of type {tag} is damaged"));
        let added = reader.add(tag, &mut Fields(fields)).unwrap_or_else(malformed);
        added.map_err(|problem| Damage::Offset(at, problem))?;
        (at, has_ended) = (next, tag == format::END);
    }
    if has_ended && at < bytes.len() {
        return Err(Damage::Offset(at, "what follows is no record".into()));
    }
    // A damaged length can hide the last record, or part of it, so that the file looks cut short.
    if !has_ended && bytes.len() > MAGIC.len() && bytes.ends_with(MAGIC) {
        return Err(Damage::Offset(checked, "a record from here on has a damaged length".into()));
    }
    let notes = &mut reader.builder.trace.notes;
    if !has_ended {
        notes.push(format!("the run did not end in order; its trace is whole up to offset {at}"));
    }
    if reader.unknown > 0 {
        notes.push(format!("records of a later halomem, which were left out: {}", reader.unknown));
    }
    Ok(reader.builder.finish())
}

/// A tag, its fields, and where the next record starts.
type Record<'a> = (u64, &'a [u8], usize);

/// The record at offset `at`, or `None` at the end of the file.
fn record(bytes: &[u8], at: usize) -> Result<Option<Record<'_>>, Damage> {
    let mut rest = Fields(&bytes[at..]);
    match (rest.number(), rest.number()) {
        (Some(tag @ 1..), Some(len @ ..=LONGEST_RECORD)) => {
            Ok(rest.bytes(len as usize).map(|fields| (tag, fields, bytes.len() - rest.0.len())))
        }
        // A file system may pad what a crash left with zeros.
        _ if bytes[at..].iter().all(|&byte| byte == 0) => Ok(None),
        (Some(1..) | None, None) if bytes.len() - at < 20 => Ok(None),
        _ => Err(Damage::Offset(at, "a record's type or length is damaged".into())),
    }
}

struct Reader {
    builder: Builder,
    /// The ids of the frames and the stacks, indexed by their numbers in the file.
    frames: Vec<FrameId>,
    stacks: Vec<StackId>,
    unknown: usize,
}

impl Reader {
    /// Adds one record to the trace. `None` if a field is missing or out of range.
    fn add(&mut self, tag: u64, fields: &mut Fields<'_>) -> Option<Built> {
        let trace = &mut self.builder.trace;
        match tag {
            format::RUN => {
                trace.run = Some(Run {
                    hardware: fields.text()?.into(),
                    fast_name: fields.text()?.into(),
                    policy: fields.text()?.into(),
                    budget: Bytes(fields.number()?),
                    granularity: Bytes(fields.number()?),
                    began: Duration::from_nanos(fields.number()?),
                })
            }
            format::SITE => trace.sites.push(fields.text()?.into()),
            format::FRAME => self.frames.push(trace.stacks.frame(fields.text()?)),
            format::STACK => {
                let frames =
                    (0..fields.number()?).map(|_| self.frames.get(fields.small::<usize>()?));
                let frames: Vec<FrameId> =
                    frames.map(|frame| frame.copied()).collect::<Option<_>>()?;
                self.stacks.push(trace.stacks.stack(&frames));
            }
            format::TOTALS => trace.totals.push(Totals {
                nanos: fields.number()?,
                fast_reserved: Bytes(fields.number()?),
                slow_reserved: Bytes(fields.number()?),
                remaps: fields.number()?,
                stalls: fields.number()?,
                stalled: Duration::from_nanos(fields.number()?),
                writing_back: Duration::from_nanos(fields.number()?),
                fetching: Duration::from_nanos(fields.number()?),
            }),
            format::CURVE => trace.curve = Some(serde_json::from_slice(fields.0).ok()?),
            format::CHECK | format::END => {}
            format::FIRST_EVENT.. => return self.event(tag, fields),
            _ => self.unknown += 1,
        }
        Some(Ok(()))
    }

    fn event(&mut self, tag: u64, fields: &mut Fields<'_>) -> Option<Built> {
        let builder = &mut self.builder;
        builder.nanos = builder.nanos.checked_add(fields.number()?)?;
        let (age, stream): (u32, _) = (fields.small()?, fields.number()?);
        let Some(action) = format::decode(tag, fields)? else {
            self.unknown += 1;
            return Some(Ok(()));
        };
        let stream = match builder.stream(stream) {
            Ok(stream) => stream,
            Err(problem) => return Some(Err(problem)),
        };
        use Action::{Allocate, EndIdlePass, EndUses, Overlap, Settle, Spill, Step, Switch, Trim};
        Some(match action {
            Allocate(tier) => {
                let (size, stack) = (fields.number()?, *self.stacks.get(fields.small::<usize>()?)?);
                let predicted = Some(fields.number()? != 0);
                let index = builder.allocate(Bytes(size), stack, stream, tier);
                index.map(|index| builder.object(index).predicted_permanent = predicted)
            }
            Switch | Settle | EndUses | Step | EndIdlePass | Overlap | Trim(_) | Spill(_) => {
                builder.push(action, None, stream);
                Ok(())
            }
            _ => {
                builder.act(action, (builder.trace.objects.len() as u32).checked_sub(age)?, stream)
            }
        })
    }
}
