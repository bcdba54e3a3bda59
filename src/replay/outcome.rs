//! What a replay found, as plain data, a table and curves.

use std::fmt::{self, Write};
use std::path::Path;

use serde::Serialize;

use super::Speeds;
use crate::lifetime::Score;
use crate::{Bytes, Result};

/// The figures of a replay. It displays as a table.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The trace's format.
    pub format: &'static str,
    /// The policy's name.
    pub policy: String,
    /// `halomem`, `quickpool` or `numa`.
    pub pool: &'static str,
    /// The fast tier's budget, if it had one.
    pub budget_bytes: Option<Bytes>,
    /// The unit of mapping, if the pool has one.
    pub page_bytes: Option<Bytes>,
    /// The events that were replayed.
    pub events: usize,
    /// The trace's allocations, without what was alive at its start.
    pub allocations: usize,
    /// The most bytes alive at once, as they were requested.
    pub peak_live_bytes: Bytes,
    /// The most that the fast tier held of the machine's memory.
    pub peak_reserved_bytes: Bytes,
    /// The most that was in use in the host tier.
    pub peak_host_bytes: Bytes,
    /// New mappings made to join scattered pages.
    pub remaps: u64,
    /// Bytes copied, in both directions.
    pub bytes_moved: Bytes,
    /// Of `bytes_moved`, those that moved only when they or their room were needed.
    pub bytes_on_demand: Bytes,
    /// Bytes served from the slow tier because no room could be made in the fast one.
    pub bytes_spilled: Bytes,
    /// The cost model.
    pub speeds: Speeds,
    /// The time of all accesses and waits, by that model.
    pub simulated_seconds: f64,
    /// Of `simulated_seconds`, the waits for copies.
    pub simulated_stall_seconds: f64,
    /// The trace's steps.
    pub steps: Vec<Step>,
    /// How well lifetimes were predicted, unless there is nothing to predict from: `f1`, `found`, `missed`,
    /// `false_alarms` and `objects`, for the permanent class.
    pub prediction: Option<Score>,
    /// What the reader noticed about the file.
    pub notes: Vec<String>,
    /// After each event, the fast tier's bytes in use and reserved.
    #[serde(skip)]
    pub(super) curves: Vec<[u64; 2]>,
}

/// One step of a replay. The first includes all that came before it.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Step {
    /// Its time by the cost model.
    pub simulated_seconds: f64,
    /// The remaps that it took.
    pub remaps: u64,
}

impl Outcome {
    /// Writes the fast tier's curves for PyDV. It replaces no file but an earlier one of these.
    pub fn save_ult(&self, path: impl AsRef<Path>) -> Result<()> {
        let mut text = String::new();
        for (name, column) in [("current_size", 0), ("actual_size", 1), ("hwm", 0)] {
            _ = writeln!(text, "# {} {name}", self.pool);
            let mut high_water = 0;
            for (index, values) in self.curves.iter().enumerate() {
                high_water = high_water.max(values[column]);
                let value = if name == "hwm" { high_water } else { values[column] };
                _ = writeln!(text, "{index} {value}");
            }
        }
        let is_ours =
            |pool| crate::trace::write_file(path.as_ref(), text.as_bytes(), pool, ".ult file");
        is_ours(b"# halomem current_size")
            .or_else(|_| is_ours(b"# quickpool current_size"))
            .or_else(|_| is_ours(b"# numa current_size"))
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut row = |name: &str, value: String| writeln!(f, "{name:<15} {value}");
        let Self { events, allocations, remaps, peak_live_bytes: live, .. } = *self;
        let (steps, reserved) = (self.steps.len(), self.peak_reserved_bytes);
        row(
            "trace",
            format!("{}: {events} events, {allocations} allocations, {steps} steps", self.format),
        )?;
        let pages = self.page_bytes.map_or(String::new(), |page| format!(", in pages of {page}"));
        row("pool", format!("{}{pages}", self.pool))?;
        row("policy", self.policy.clone())?;
        row("budget", self.budget_bytes.map_or("none".into(), |budget| budget.to_string()))?;
        row("peak live", live.to_string())?;
        row("peak reserved", reserved.to_string())?;
        if self.peak_host_bytes > Bytes::ZERO {
            row("peak in host", self.peak_host_bytes.to_string())?;
            row(
                "moved",
                format!("{}, {} of it on demand", self.bytes_moved, self.bytes_on_demand),
            )?;
            row("spilled", self.bytes_spilled.to_string())?;
        } else if reserved > Bytes::ZERO {
            row("live / reserved", format!("{:.4}", live.0 as f64 / reserved.0 as f64))?;
        }
        let last = |text: fn(&Step) -> String| {
            self.steps
                .last()
                .map_or(String::new(), |step| format!("; the last step took {}", text(step)))
        };
        row("remaps", format!("{remaps}{}", last(|step| step.remaps.to_string())))?;
        let [all, stalled] = [self.simulated_seconds, self.simulated_stall_seconds].map(millis);
        let step = last(|step| millis(step.simulated_seconds));
        row("simulated time", format!("{all}, {stalled} of it in stalls{step}"))?;
        self.prediction.iter().try_for_each(|score| row("lifetimes", score.to_string()))?;
        self.notes.iter().try_for_each(|note| row("note", note.clone()))
    }
}

fn millis(seconds: f64) -> String {
    format!("{:.3} ms", seconds * 1e3)
}
