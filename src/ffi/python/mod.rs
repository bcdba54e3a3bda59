//! The Python extension module, and the functions that the shim calls.

mod allocator;
mod borrowing;
mod builtins;
mod compiled;
mod deferring;
mod frames;
mod guards;
mod keeping;
mod kernel_heap;
mod labels;
mod launches;
mod module;
mod notices;
mod originals;
mod recomputing;
mod reports;
mod resting;
mod saved;
mod settings;
mod simulation;
mod sites;
mod terminating;
mod torch_api;
mod traces;
mod weak_references;
