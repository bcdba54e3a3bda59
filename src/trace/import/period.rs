//! Finding the steps of a trace that marks none, from the period of its allocations.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::trace::stacks::is_of_a_forward;
use crate::trace::{Action, Event, Object, Trace};

/// The fewest repeats that count as steps. Fewer show no period, and would not change what is permanent.
const FEWEST_STEPS: usize = 3;
const MOST_TRIED: usize = 32;

pub(super) fn mark_steps(mut trace: Trace) -> Trace {
    if trace.events.iter().any(|event| event.action == Action::Step) {
        return trace;
    }
    let Some(ends) = step_ends(&trace) else { return trace };
    let shifted = |event: usize| event + ends.partition_point(|&end| end <= event);
    for object in &mut trace.objects {
        (object.born, object.died) = (shifted(object.born), object.died.map(shifted));
    }
    let (old, mut from) = (std::mem::take(&mut trace.events), 0);
    for &end in &ends {
        trace.events.extend(&old[from..end]);
        let nanos = old[end - 1].nanos;
        trace.events.push(Event { nanos, action: Action::Step, object: None, stream: 0 });
        from = end;
    }
    trace.events.extend(&old[from..]);
    trace.notes.push(format!("it marks no steps; {} were found from its period", ends.len()));
    trace
}

/// The events before which steps end. Each step begins with an allocation that occurs once in every step,
/// and the rarest such allocation belongs to the outermost loop.
fn step_ends(trace: &Trace) -> Option<Vec<usize>> {
    let objects: Vec<&Object> = trace.objects.iter().filter(|object| !object.inherited).collect();
    // Sizes may vary with the batch, so they identify an allocation only if the trace has no real stacks.
    let has_stacks = trace.stacks.are_real();
    let token = |it: &&Object| (it.stack, if has_stacks { 0 } else { it.size.0 });
    let tokens: Vec<_> = objects.iter().map(token).collect();
    let mut places: FxHashMap<_, Vec<usize>> = FxHashMap::default();
    tokens
        .iter()
        .enumerate()
        .for_each(|(place, token)| places.entry(token).or_default().push(place));
    let mut earliest = BTreeMap::<usize, Vec<usize>>::new();
    for places in places.into_values().filter(|places| places.len() >= FEWEST_STEPS) {
        let known = earliest.entry(places.len()).or_insert_with(|| places.clone());
        *known = places.min(std::mem::take(known));
    }
    let steps_from = |starts: Vec<usize>| {
        let mut alike: FxHashMap<u64, (usize, usize)> = FxHashMap::default();
        for pair in starts.windows(2) {
            let body = &tokens[pair[0]..pair[1]];
            alike.entry(FxBuildHasher.hash_one(body)).or_insert((0, pair[0])).0 += 1;
        }
        let (count, start) = alike.into_values().max()?;
        let next = starts[starts.partition_point(|&it| it <= start)];
        let (body, last) = (&tokens[start..next], *starts.last()?);
        let is_period =
            count >= 2 && count * 2 >= starts.len() && (count + 1) * body.len() * 2 > tokens.len();
        let is_layer =
            is_one_call(trace, &objects[start..next]) && !body.starts_with(&tokens[last..]);
        let mut ends: Vec<usize> = starts[1..].iter().map(|&it| objects[it].born).collect();
        if tokens[last..].starts_with(body) {
            ends.push(objects.get(last + body.len()).map_or(trace.events.len(), |it| it.born));
        }
        (is_period && !is_layer).then_some(ends)
    };
    earliest.into_values().take(MOST_TRIED).find_map(steps_from)
}

/// Whether all these objects come from one line of a model's forward, as those of a layer do.
fn is_one_call(trace: &Trace, objects: &[&Object]) -> bool {
    let mut shared: Vec<&str> = trace.stack(objects[0]).filter(|it| is_of_a_forward(it)).collect();
    for object in objects {
        shared.retain(|&frame| trace.stack(object).any(|other| other == frame));
    }
    !shared.is_empty()
}
