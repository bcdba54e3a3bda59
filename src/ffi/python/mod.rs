//! The Python extension module, and the callbacks through which PyTorch allocates.

mod allocator;
mod bound;
mod frames;
mod graphs;
mod kernel_heap;
mod ledger;
mod module;
mod process;
mod recompute;
mod reports;
mod saved;
mod sites;
mod storage;
mod torch_abi;
mod torch_api;
mod traces;
