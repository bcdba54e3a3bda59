//! A timeline in Chrome's JSON trace format, which Perfetto opens.

use std::fmt::Write;

use serde_json::{Value, json};

use super::Timeline;
use super::places::Places;
use super::sites::SiteRows;
use crate::trace::{Action, Trace};

/// The most events exported. Each takes about 150 bytes, and a browser has to load them all.
const MOST_EVENTS: usize = 500_000;
const STEPS: u32 = 1;
const MOVES: u32 = 2;

/// The trace as JSON for Perfetto. In a trace without times, an event takes a microsecond.
pub(crate) fn export(trace: &Trace) -> String {
    let (timeline, permanence) = (Timeline::of(trace), trace.permanence());
    let mut places = Places::new(trace, &permanence);
    let sites = SiteRows::new(&timeline, &places.classes, &permanence);
    let scale = if timeline.has_times { 1e6 } else { 1.0 };
    let micros = |event: usize| (timeline.time(event) * scale * 1e3).round() / 1e3;

    let mut text = String::from(r#"{"halomem_timeline": 1, "traceEvents": ["#);
    text += r#"{"ph":"M","pid":1,"name":"process_name","args":{"name":"halomem"}}"#;
    let mut put = |mut event: Value| {
        event["pid"] = 1.into();
        _ = write!(text, ",\n{event}");
    };
    for (tid, name) in [(STEPS, "steps"), (MOVES, "moves")] {
        put(json!({"ph": "M", "tid": tid, "name": "thread_name", "args": {"name": name}}));
    }
    let (mut held, mut steps) = ([0; 3], 0);
    for (index, event) in trace.events.iter().enumerate().take(MOST_EVENTS) {
        let ts = micros(index);
        if let Some(moved) = places.apply(index) {
            let args =
                json!({"bytes": moved.size, "site": moved.object.map(|it| sites.name_of(it))});
            put(
                json!({"ph": "i", "s": "t", "tid": MOVES, "ts": ts, "name": moved.cause, "args": args}),
            );
        }
        for (place, name) in ["fast tier", "host tier", "dropped"].into_iter().enumerate() {
            let bytes: u64 = places.bytes[place].iter().sum();
            if std::mem::replace(&mut held[place], bytes) != bytes {
                put(json!({"ph": "C", "ts": ts, "name": name, "args": {"bytes": bytes}}));
            }
        }
        match (event.action, event.object.map(|object| object as usize)) {
            (Action::Step, _) => {
                let (start, name) = (micros(timeline.start(steps)), format!("step {}", steps + 1));
                put(json!({"ph": "X", "tid": STEPS, "ts": start, "dur": ts - start, "name": name}));
                steps += 1;
            }
            (Action::Allocate(_), Some(id)) => {
                let (object, name) = (&trace.objects[id], places.classes[id]);
                let end = micros(object.died.unwrap_or(usize::MAX).min(MOST_EVENTS));
                let args = json!({"bytes": object.size, "site": sites.name_of(id)});
                put(
                    json!({"ph": "b", "cat": "object", "id": id, "ts": ts, "name": name, "args": args}),
                );
                put(json!({"ph": "e", "cat": "object", "id": id, "ts": end, "name": name}));
            }
            _ => {}
        }
    }
    if trace.events.len() > MOST_EVENTS {
        let name = format!("cut after {MOST_EVENTS} of {} events", trace.events.len());
        put(json!({"ph": "i", "s": "g", "ts": micros(MOST_EVENTS), "name": name}));
    }
    text + "]}\n"
}
