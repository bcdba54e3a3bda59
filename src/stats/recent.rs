//! Figures for the job's latest steps, which leave out its loading and its first steps.

use std::fmt::{Display, Formatter, Result};

use serde::Serialize;

use super::printable;
use crate::Bytes;

/// The plan counts as settled after this many rounds. A round is a step or, in a job without steps, a pass.
pub(crate) const SETTLED: u64 = 5;
/// The most rounds that count as recent.
pub(crate) const MOST_ROUNDS: usize = 10;
/// The most tensors that a `Crossing` names.
pub(crate) const TENSORS_NAMED: usize = 3;
/// Work in host memory is not reported unless it exceeds the budget divided by this.
const TRIFLE: u64 = 256;

/// What a job has done in one round, or since it began.
#[derive(Clone, Copy, Default, derive_more::Add, derive_more::Sub, derive_more::Sum)]
pub(crate) struct Figures {
    pub seconds: f64,
    pub stalled: f64,
    pub rebuilding: f64,
    pub moved: Bytes,
    pub recomputed: Bytes,
    pub tiled: Bytes,
    pub spilled: Bytes,
    pub across_link: Bytes,
    pub remaps: u64,
}

impl Figures {
    pub fn in_host(&self) -> Bytes {
        self.across_link.max(self.spilled)
    }
}

/// How far a job has come, whether it is running or was read from a trace.
pub(crate) struct Progress {
    /// `step` or `pass`.
    pub round: &'static str,
    /// The number of the latest round, and how many rounds have ended under the present settings.
    pub last: u64,
    pub count: u64,
    pub last_in_host: Option<u64>,
}

/// How many of `count` rounds are recent.
pub(crate) fn recent_among(count: u64) -> usize {
    (count as usize / 2).min(MOST_ROUNDS)
}

/// Whether the job keeps working in host memory: in at least two recent rounds, or in the only one.
pub(crate) fn keeps_crossing(
    recent: impl Iterator<Item = Figures> + Clone,
    capacity: Bytes,
) -> bool {
    let crossing = recent.clone().filter(|it| it.in_host() > capacity / TRIFLE);
    crossing.count() >= recent.count().clamp(1, 2)
}

/// The means of the later half of the job's rounds, ten at most. A round is a step or, in a job that
/// marks none, a pass.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Recent {
    /// `step` or `pass`.
    pub round: &'static str,
    /// The number of the first round that is counted, from 1.
    pub first: u64,
    /// The number of the last.
    pub last: u64,
    /// Whether enough rounds have run for the policy to have learnt the job.
    pub is_settled: bool,
    /// The mean time of a round.
    pub seconds: f64,
    /// Of that, the job's waits for copies.
    pub stall_seconds: f64,
    /// Of that, an estimate for computing dropped objects again. A trace has none, and gives NaN.
    pub rebuild_seconds: f64,
    /// The bytes copied in a round, in both directions.
    pub bytes_moved: Bytes,
    /// The bytes dropped and computed again in a round.
    pub bytes_recomputed: Bytes,
    /// The bytes of a round's results that were computed in tiles, and never existed whole.
    pub bytes_tiled: Bytes,
    /// The bytes served from the slow tier in a round because no room could be made in the fast one.
    pub bytes_spilled: Bytes,
    /// The bytes that a round's operators read or made in the slow tier, counted at each use.
    pub bytes_across_link: Bytes,
    /// The most memory that any of these rounds would have held with no budget.
    pub bytes_needed: Bytes,
    /// The number of the latest round that worked in host memory. It is past `last` for work since then.
    pub last_in_host: Option<u64>,
    /// `last_in_host` in words, to end a sentence with.
    pub when_in_host: Option<String>,
    /// Why the job goes on working in host memory, if it does.
    pub crossing: Option<Crossing>,
}

/// Work on objects that are in host memory. Its sentences are for people, and may be reworded.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Crossing {
    /// The names of the objects that it was done on most.
    pub tensors: Vec<String>,
    /// The source line that did most of it.
    pub line: Option<String>,
    /// Why the objects are in host memory. A trace does not record that, so its `cause` and `cure` are
    /// empty.
    pub cause: String,
    /// What the user can do about that.
    pub cure: String,
}

/// Why an object was in host memory when it was used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum CrossingReason {
    NoRoom,
    Fixed,
    Rule,
}

/// The facts about the job that the advice depends on, beside the `CrossingReason`.
pub(crate) struct Circumstances<'a> {
    pub capacity: Bytes,
    /// Whether the card has room for a larger budget.
    pub can_grow: bool,
    /// Whether a request found no room only because bound tensors could not move at that moment.
    pub was_interrupted: bool,
    /// Whether other tensors could not leave because the slow tier was full.
    pub was_host_full: bool,
    pub policy: &'a str,
    /// The most that one operator has read and made.
    pub largest_operator: Bytes,
    /// The most fast memory that was held by what can't move.
    pub fixed: Bytes,
    /// The most fast memory that was held by rules.
    pub kept_by_rules: Bytes,
}

impl CrossingReason {
    /// The cause and the cure.
    pub fn explain(self, job: &Circumstances<'_>) -> (String, String) {
        let &Circumstances { capacity, policy, largest_operator, fixed, kept_by_rules, .. } = job;
        let or_raise = if job.can_grow { ", or raise --budget" } else { "" };
        let is_crowded =
            fixed > capacity / 4 && largest_operator < capacity && !job.was_interrupted;
        let keep_addresses = format!(
            "Delete those that are not needed, make the others after halomem has started, and take \
             the addresses of fewer (runtime.borrowers names the extensions that keep none)\
             {or_raise}."
        );
        let fixing = "were taken by data_ptr(), DLPack, NumPy, an extension or a CUDA graph, or halomem \
            was not watching when they were made";
        match self {
            Self::Rule => (
                "A rule with tier = \"host\" keeps them there.".into(),
                "Remove the rule, and the policy brings them in when they are needed.".into(),
            ),
            Self::Fixed => {
                (format!("They can't come back: their addresses {fixing}."), keep_addresses)
            }
            Self::NoRoom if job.was_host_full => (
                "The host tier is nearly full, so other tensors could not leave.".into(),
                format!(
                    "Use a smaller batch, or give the job more host memory (--host-budget){or_raise}."
                ),
            ),
            Self::NoRoom if kept_by_rules > capacity / 4 && largest_operator < capacity => (
                format!(
                    "Rules with tier = \"fast\" keep {kept_by_rules} of the budget of {capacity} for other \
                     tensors."
                ),
                format!("Narrow those rules{or_raise}."),
            ),
            Self::NoRoom if is_crowded => (
                format!(
                    "{fixed} of the budget of {capacity} can't move: those tensors' addresses {fixing}."
                ),
                keep_addresses,
            ),
            Self::NoRoom if policy != "halo" && largest_operator * 2 < capacity => (
                format!("The policy {policy} leaves them there."),
                format!("Use the policy halo{or_raise}."),
            ),
            Self::NoRoom
                if largest_operator * 2 < capacity
                    || (job.was_interrupted && largest_operator < capacity) =>
            {
                (
                    format!(
                        "No operator needs more than {largest_operator} of the budget of {capacity}, but the \
                     other tensors could not leave just then. That happens inside a C++ extension, and \
                     while collectives or other threads use them."
                    ),
                    format!("Make fewer or smaller such calls{or_raise}."),
                )
            }
            Self::NoRoom => (
                format!(
                    "One operator needs {largest_operator} at once, beside what else is in use, and \
                     the budget is {capacity}."
                ),
                format!(
                    "Use a smaller batch or smaller layers{or_raise}. `halomem plan` shows the budget \
                     that the job needs."
                ),
            ),
        }
    }
}

impl Display for Crossing {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let subject = if self.tensors.is_empty() { "The tensors" } else { "They" };
        if !self.tensors.is_empty() {
            write!(f, "The tensors come from {}. ", printable(&self.tensors.join("; ")))?;
        }
        if let Some(line) = &self.line {
            write!(f, "{subject} are used most at {}. ", printable(line))?;
        }
        write!(f, "{} {}", self.cause, self.cure)
    }
}

impl Recent {
    /// From the figures of the recent rounds, of which there is at least one.
    pub(crate) fn new(
        Progress { round, last, count, last_in_host }: Progress,
        recent: impl Iterator<Item = Figures> + Clone,
        bytes_needed: Bytes,
        crossing: Option<Crossing>,
    ) -> Self {
        let (rounds, sum) = (recent.clone().count() as u64, recent.sum::<Figures>());
        let first = last + 1 - rounds;
        let when = |number| match number {
            _ if number > last => format!("most recently after the last {round}"),
            _ if number >= first.min(SETTLED) => format!("most recently in {round} {number}"),
            _ => "only while it started".into(),
        };
        Self {
            round,
            first,
            last,
            is_settled: count >= SETTLED,
            seconds: sum.seconds / rounds as f64,
            stall_seconds: sum.stalled / rounds as f64,
            rebuild_seconds: sum.rebuilding / rounds as f64,
            bytes_moved: sum.moved / rounds,
            bytes_recomputed: sum.recomputed / rounds,
            bytes_tiled: sum.tiled / rounds,
            bytes_spilled: sum.spilled / rounds,
            bytes_across_link: sum.across_link / rounds,
            bytes_needed,
            last_in_host,
            when_in_host: last_in_host.map(when),
            crossing,
        }
    }

    /// The line for a job that has settled.
    pub(crate) fn describe(&self) -> String {
        let Self { round, last, bytes_needed, .. } = self;
        let work = [
            ("copies", self.bytes_moved, ""),
            ("rebuilds", self.bytes_recomputed, ""),
            ("tiles", self.bytes_tiled, ""),
            ("works on", self.in_host(), " in host memory"),
        ];
        let work = work.into_iter().filter(|part| part.1 > Bytes::ZERO);
        let work: Vec<_> =
            work.map(|(verb, bytes, rest)| format!("{verb} {bytes}{rest}")).collect();
        let start = format!("at {round} {last}: unaided, the job would need {bytes_needed}.");
        let Some((final_part, others)) = work.split_last() else {
            return format!("{start} It fits, and nothing moves.");
        };
        let and = if others.is_empty() { "" } else { " and " };
        let share = ((self.stall_seconds + self.rebuild_seconds) / self.seconds).min(1.0) * 100.0;
        let beside = if self.crossing.is_some() { ", beside the work in host memory" } else { "" };
        format!(
            "{start} Each {round} {}{and}{final_part}. Rebuilding and waiting for copies take about \
             {share:.0}% of its {:.0} ms{beside}.",
            others.join(", "),
            self.seconds * 1e3
        )
    }

    /// The warning for a job that goes on working in host memory.
    pub(crate) fn warning(&self) -> Option<String> {
        let (round, bytes, crossing) = (self.round, self.in_host(), self.crossing.as_ref()?);
        Some(format!("each {round} works on {bytes} in host memory, which is slow. {crossing}"))
    }

    fn in_host(&self) -> Bytes {
        self.bytes_across_link.max(self.bytes_spilled)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cause(largest_operator: u64, fixed: u64, was_interrupted: bool) -> String {
        let [capacity, largest_operator, fixed] = [9, largest_operator, fixed].map(Bytes::mib);
        let (can_grow, was_host_full, policy) = (true, false, "halo");
        let job = Circumstances {
            capacity,
            can_grow,
            was_interrupted,
            was_host_full,
            policy,
            largest_operator,
            fixed,
            kept_by_rules: Bytes::ZERO,
        };
        CrossingReason::NoRoom.explain(&job).0
    }

    #[test]
    fn only_an_operator_that_takes_much_of_the_budget_is_blamed_for_a_spill() {
        assert!(cause(2, 0, false).contains("could not leave"));
        assert!(cause(8, 0, false).starts_with("One operator needs"));
    }

    #[test]
    fn fixed_tensors_are_not_blamed_where_others_could_have_left() {
        assert!(cause(2, 4, false).contains("can't move"));
        assert!(cause(2, 4, true).contains("could not leave"));
    }
}
