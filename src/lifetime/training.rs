//! Fitting a model to traces, and judging it on another.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::features::{History, Measures};
use super::forest::{self, Question, Row};
use super::model::encode;
use super::{Model, Score};
use crate::trace::stacks::StackId;
use crate::trace::{Action, Trace};
use crate::{Error, Result};

/// A model, and how good it is. It displays as a short report.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Training {
    /// The model.
    #[serde(skip)]
    pub model: Model,
    /// Whether the scores are from a trace that was not trained on.
    pub is_held_out: bool,
    /// The forest's score.
    pub forest: Score,
    /// The score of a baseline that looks up each whole stack's commoner class. Unknown stacks count as
    /// temporary.
    pub stack_table: Score,
    /// How much each feature matters to the forest.
    pub importance: Importance,
}

/// Each feature's share of the impurity that the forest's splits remove.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Importance {
    /// The frames of the call stack.
    pub backtrace: f64,
    /// The step, and the allocations so far.
    pub timing: f64,
    /// The allocations so far from the same stack.
    pub frequency: f64,
    /// The size.
    pub size: f64,
}

/// An allocation whose class is known.
struct Sample {
    figures: Measures,
    permanent: bool,
}

impl Training {
    /// Fits a forest to `traces`, and scores it on `held_out` or, with none, on `traces`.
    pub fn run(traces: &[Trace], held_out: Option<&Trace>) -> Result<Self> {
        let names = traces.iter().flat_map(|trace| &trace.stacks.frames);
        let names: BTreeSet<&str> = names.map(|name| &**name).collect();
        let names: Vec<String> = names.into_iter().map(String::from).collect();

        let mut table: FxHashMap<Vec<&str>, [u64; 2]> = FxHashMap::default();
        let mut groups: BTreeMap<Vec<u32>, FxHashMap<Measures, [f64; 2]>> = BTreeMap::new();
        for trace in traces {
            for (stack, samples) in by_stack(trace) {
                let counts = table.entry(trace.stacks.names(stack).collect()).or_default();
                let group = groups.entry(encode(&names, trace.stacks.names(stack))).or_default();
                for sample in samples {
                    counts[usize::from(sample.permanent)] += 1;
                    group.entry(sample.figures).or_default()[usize::from(sample.permanent)] += 1.0;
                }
            }
        }
        let rows = groups.iter().flat_map(|(frames, group)| {
            group.iter().map(|(&figures, &counts)| Row { frames, figures, counts })
        });
        let rows: Vec<Row<'_>> = rows.collect();
        if rows.is_empty() {
            return Err(Error::File(
                "the traces have no allocation whose lifetime is known".into(),
            ));
        }
        let (trees, gains) = forest::fit(&rows, names.len());
        let model = Model::new(names, trees);

        let (mut by_forest, mut by_table) = (Vec::new(), Vec::new());
        for trace in held_out.map_or(traces, std::slice::from_ref) {
            for (stack, samples) in by_stack(trace) {
                let names: Vec<&str> = trace.stacks.names(stack).collect();
                let listed = table.get(&names).is_some_and(|counts| counts[1] > counts[0]);
                let (frames, mut verdicts) =
                    (model.encode(names.into_iter()), FxHashMap::default());
                for Sample { figures, permanent } in samples {
                    let verdict = || model.is_permanent(&frames, figures);
                    by_forest.push((*verdicts.entry(figures).or_insert_with(verdict), permanent));
                    by_table.push((listed, permanent));
                }
            }
        }
        Ok(Self {
            model,
            is_held_out: held_out.is_some(),
            forest: by_forest.into_iter().collect(),
            stack_table: by_table.into_iter().collect(),
            importance: Importance::of(&gains),
        })
    }
}

fn by_stack(trace: &Trace) -> BTreeMap<StackId, Vec<Sample>> {
    let (labels, mut history) = (trace.permanence(), History::default());
    let mut samples: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for event in &trace.events {
        history.steps += u64::from(event.action == Action::Step);
        if let (Action::Allocate(_), Some(index)) = (event.action, event.object) {
            let object = &trace.objects[index as usize];
            let figures = history.allocate(object.stack, object.size);
            if let Some(permanent) = labels[index as usize] {
                samples.entry(object.stack).or_default().push(Sample { figures, permanent });
            }
        }
    }
    samples
}

impl Importance {
    fn of(gains: &[(Question, f64)]) -> Self {
        let (total, mut shares) =
            (gains.iter().map(|(_, gain)| gain).sum::<f64>(), Self::default());
        for (question, gain) in gains {
            *match question {
                Question::Frame(_) => &mut shares.backtrace,
                Question::Step(_) | Question::Time(_) => &mut shares.timing,
                Question::Frequency(_) => &mut shares.frequency,
                Question::Size(_) => &mut shares.size,
            } += gain / total;
        }
        shares
    }
}

impl fmt::Display for Training {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let on = match self.is_held_out {
            true => "a run that was not trained on",
            false => "the run that was trained on, which flatters; give a second trace",
        };
        writeln!(f, "The permanent class, on {on}:")?;
        writeln!(f, "  forest           {}", self.forest)?;
        writeln!(f, "  table of stacks  {}", self.stack_table)?;
        writeln!(f, "Importance:")?;
        let Importance { backtrace, timing, frequency, size } = self.importance;
        [
            ("backtrace", backtrace),
            ("timing", timing),
            ("site frequency", frequency),
            ("size", size),
        ]
        .into_iter()
        .try_for_each(|(name, share)| writeln!(f, "  {name:<15} {:>5.1}%", share * 100.0))
    }
}
