//! A kernel heap on the runtime that serves PyTorch. `python/halomem/kernels.py` wraps it.

use std::mem::ManuallyDrop;
use std::time::Duration;

use pyo3::prelude::*;

use super::guards::guarded;
use crate::torch::process;
use crate::{Addr, Bytes, Error, KernelHeapOptions, Result, Size, Stream};

/// The files of `halomem.cuh`, each after those that it includes.
const HEADERS: [&str; 10] = [
    include_str!("../../../kernels/include/halomem/platform.cuh"),
    include_str!("../../../kernels/include/halomem/layout.cuh"),
    include_str!("../../../kernels/include/halomem/tools.cuh"),
    include_str!("../../../kernels/include/halomem/ring.cuh"),
    include_str!("../../../kernels/include/halomem/stock.cuh"),
    include_str!("../../../kernels/include/halomem/slabs.cuh"),
    include_str!("../../../kernels/include/halomem/runs.cuh"),
    include_str!("../../../kernels/include/halomem/fresh.cuh"),
    include_str!("../../../kernels/include/halomem/freed.cuh"),
    include_str!("../../../kernels/include/halomem.cuh"),
];

/// `halomem.cuh` as one text.
#[pyfunction]
pub(super) fn kernel_header() -> String {
    let lines = HEADERS.iter().flat_map(|header| header.split_inclusive('\n'));
    lines
        .filter(|line| !line.starts_with("#include") && !line.starts_with("#pragma once"))
        .collect()
}

#[pyclass(frozen, module = "halomem._native")]
pub(super) struct KernelHeap(Option<crate::KernelHeap>);

impl KernelHeap {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&crate::KernelHeap) -> Result<T> + Send,
    ) -> Result<T> {
        let heap = self.0.as_ref().filter(|_| !process::is_forked());
        let heap = heap.ok_or_else(|| {
            Error::Config("halomem does not work in a forked child; use 'spawn'".into())
        })?;
        py.detach(|| guarded(|| work(heap)))
    }
}

#[pymethods]
impl KernelHeap {
    #[new]
    fn new(
        py: Python<'_>,
        device: usize,
        reserve: &str,
        timeout: Duration,
        checked: bool,
    ) -> Result<Self> {
        let open = || {
            let runtime = &process::device(device)?.runtime;
            let reserve = reserve.parse::<Size>()?.of(runtime.terms().budget);
            crate::KernelHeap::open(runtime, &KernelHeapOptions { reserve, timeout, checked })
        };
        py.detach(|| guarded(open)).map(|heap| Self(Some(heap)))
    }

    fn handle(&self, py: Python<'_>) -> Result<[u64; 8]> {
        self.with(py, |heap| Ok(heap.handle()?.0))
    }

    fn allocate(&self, py: Python<'_>, size: u64) -> Result<u64> {
        self.with(py, |heap| Ok(heap.allocate(Bytes(size))?.0))
    }

    fn free(&self, py: Python<'_>, block: u64, stream: u64) -> Result<()> {
        self.with(py, |heap| heap.free(Addr(block), Stream(stream)))
    }

    fn rebalance(&self, py: Python<'_>, stream: u64) -> Result<u64> {
        self.with(py, |heap| Ok(heap.rebalance(Stream(stream))?.0))
    }

    fn trim(&self, py: Python<'_>, stream: u64) -> Result<()> {
        self.with(py, |heap| heap.trim(Stream(stream)))
    }

    fn check(&self, py: Python<'_>) -> Result<()> {
        self.with(py, crate::KernelHeap::check)
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize::pythonize(py, &self.with(py, |heap| Ok(heap.stats()))?)?)
    }
}

impl Drop for KernelHeap {
    fn drop(&mut self) {
        // A forked child has no service thread to join.
        if process::is_forked() {
            _ = ManuallyDrop::new(self.0.take());
        }
    }
}
