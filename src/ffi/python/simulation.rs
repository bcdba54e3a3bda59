//! Simulated GPUs in the place of real ones, so that tests can run PyTorch's CUDA allocator
//! interface on a machine that has none. `tests/python/fake_cuda` forwards CUDA's calls here.

use pyo3::prelude::*;

use crate::backend::{Backend, Peering};
use crate::torch::process;
use crate::units::Span;
use crate::{Addr, Bytes, Result, Sim, SimSpec, Stream};

#[pyclass(frozen, module = "halomem._native")]
pub(super) struct SimulatedGpus(Vec<Sim>);

#[pymethods]
impl SimulatedGpus {
    /// Makes the simulated GPUs, on which the process's runtimes are opened from now on.
    #[new]
    fn new(count: usize, memory: u64, are_linked: bool) -> Self {
        let first = Sim::new(SimSpec {
            fast: Bytes(memory),
            slow: Bytes(memory * 4),
            link: Bytes::gib(50),
        });
        let others: Vec<Sim> = (1..count).map(|_| first.another_gpu(are_linked)).collect();
        let all = [vec![first], others].concat();
        process::simulate(all.clone());
        Self(all)
    }

    fn create_stream(&self, gpu: usize) -> Result<u64> {
        self.0[gpu].create_stream().map(Stream::raw)
    }

    fn destroy_stream(&self, gpu: usize, stream: u64) -> Result<()> {
        self.0[gpu].destroy_stream(Stream(stream))
    }

    /// Makes a stream of `gpu` wait for one of `other_gpu`.
    fn wait_stream(&self, gpu: usize, stream: u64, other_gpu: u32, other: u64) -> Result<()> {
        self.0[gpu].wait_stream(Stream(stream), Stream(other).on_gpu(other_gpu))
    }

    fn synchronize(&self) {
        self.0[0].synchronize();
    }

    fn write(&self, gpu: usize, stream: u64, to: u64, bytes: &[u8]) -> Result<()> {
        self.0[gpu].write(bytes, Addr(to), Stream(stream))
    }

    fn read(&self, gpu: usize, stream: u64, start: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.0[gpu].read(Addr(start), &mut bytes, Stream(stream)).map(|()| bytes)
    }

    fn copy(&self, gpu: usize, stream: u64, start: u64, to: u64, len: u64) -> Result<()> {
        self.0[gpu].copy(Span::new(Addr(start), Bytes(len)), Addr(to), Stream(stream))
    }

    fn is_pinned(&self, addr: u64) -> bool {
        self.0[0].is_pinned(Addr(addr))
    }

    fn faults(&self) -> Vec<String> {
        self.0[0].faults()
    }
}
