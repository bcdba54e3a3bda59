//! The Rust side of the shim, the C++ library in `shim/` that alone touches PyTorch's C++.
//!
//! From the bottom up: `table` and `shim` are the calls between Rust and C++. `storage_table` is what is
//! known of one device's storages, and `process` has the devices. `claims`, `binding`, `recording`,
//! `rebuilding`, `saving`, `loans`, `compiled` and `blocks` update a storage table as the job runs, and
//! `operators` drives them. `steps` and `ease` decide how much is watched.
//! `concealed` has the storages that are compressed. `deferred` puts off row-wise operators, and `tiles` runs
//! them later. `threads`, `changes`, `outdated` and `generators` keep the job from seeing the global settings
//! and the random state under which a call is replayed.
#![cfg_attr(not(feature = "python"), allow(dead_code))]

pub(crate) mod binding;
pub(crate) mod blocks;
pub(crate) mod budgets;
mod changes;
pub(crate) mod claims;
pub(crate) mod collectives;
pub(crate) mod compiled;
pub(crate) mod concealed;
pub(crate) mod deferred;
mod ease;
pub(crate) mod extensions;
pub(crate) mod generators;
pub(crate) mod gil;
mod leaves;
pub(crate) mod libraries;
mod lineage;
pub(crate) mod lines;
mod loans;
pub(crate) mod occupancy;
pub(crate) mod operators;
pub(crate) mod outdated;
mod owner;
mod period;
pub(crate) mod pools;
pub(crate) mod postponed;
pub(crate) mod process;
pub(crate) mod program;
mod reachable;
mod rebuilding;
pub(crate) mod recording;
mod saving;
pub(crate) mod sharing;
pub(crate) mod shim;
pub(crate) mod steps;
pub(crate) mod storage;
pub(crate) mod storage_table;
mod streams;
pub(crate) mod table;
pub(crate) mod threads;
pub(crate) mod tiles;
pub(crate) mod triton;
mod widths;
