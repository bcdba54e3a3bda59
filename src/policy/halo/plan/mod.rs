//! What to move and when, given the record of a pass. Nothing here sees the running job.
//!
//! `cache` keeps the known passes and says when a planning `task` is due. In a task, `mixes` tries mixes
//! of `drops` and `copies` and compares them by their `forecast`, and `ladder` ranks the winner's `moves`.

mod backlog;
mod cache;
mod compressing;
mod copies;
mod drops;
mod ending;
mod forecast;
mod ladder;
mod link;
mod mixes;
mod moves;
mod outlook;
mod profile;
mod ranking;
mod rereads;
mod streaming;
mod task;

pub(crate) use backlog::Backlog;
pub(crate) use cache::{Course, Match, PlanCache, Terms, tolerance};
pub(crate) use compressing::Compressing;
pub(crate) use drops::{EXPOSED_COPY, LONGEST_CHAIN};
pub(crate) use mixes::MOST_SPILLS;
pub(crate) use moves::{Prefetch, Rung};
pub(crate) use outlook::point;
pub(crate) use profile::MemoryProfile;
pub(crate) use ranking::{Ranking, RankingRequest, Scores};
pub(crate) use task::Task;
