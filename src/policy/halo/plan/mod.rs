//! What to move and when, given the record of a pass. Nothing here sees the running job.
//!
//! `library` keeps the passes and says when a `task` is due. That has `tactics` try mixes of `drops`
//! and `copies`, compares them by their `forecast`, and ranks the winner's `moves` on a `ladder`.

mod backlog;
mod copies;
mod drops;
mod ending;
mod forecast;
mod ladder;
mod levels;
mod library;
mod link;
mod moves;
mod outlook;
mod ranking;
mod tactics;
mod task;

pub(crate) use backlog::Backlog;
pub(crate) use drops::{EXPOSED_COPY, LONGEST_CHAIN};
pub(crate) use levels::Levels;
pub(crate) use library::{Course, Library, Match, Terms, tolerance};
pub(crate) use moves::{Prefetch, Rung};
pub(crate) use outlook::point;
pub(crate) use ranking::{Question, Ranking, Scores};
pub(crate) use tactics::MOST_SPILLS;
pub(crate) use task::Task;
