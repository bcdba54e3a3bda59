//! A simulated device, and a training job that checks every byte it gets back.
#![allow(dead_code)]

pub mod model;
pub mod program;
pub mod tensors;

use std::time::Duration;

use halomem::policy::Registry;
use halomem::{Allocation, Bytes, Config, Result, Runtime, Sim, SimSpec, Stream, Tier};

/// Kernels are eight times as fast as the link.
pub const LINK: Bytes = Bytes::mib(1);

pub fn kernel_time(size: Bytes) -> Duration {
    Duration::from_secs_f64(size.0 as f64 / (LINK.0 * 8) as f64)
}

pub fn open(config: &Config, registry: &Registry) -> (Sim, Runtime) {
    let sim = Sim::new(SimSpec { fast: Bytes::mib(16), slow: Bytes::mib(32), link: LINK });
    let runtime = Runtime::simulated(config, registry, &sim).unwrap();
    (sim, runtime)
}

pub struct Job {
    pub sim: Sim,
    pub runtime: Runtime,
    pub stream: Stream,
}

/// The sizes that a model of `layers` saves, for a batch of `scale`. Few are whole pages.
pub fn model(layers: u64, scale: u64) -> Vec<Bytes> {
    (0..layers * 3).map(|i| Bytes([1000, 2600, 700][i as usize % 3] * scale)).collect()
}

pub fn total(sizes: &[Bytes]) -> Bytes {
    sizes.iter().copied().sum()
}

impl Job {
    pub fn new(policy: &str, budget: Bytes) -> Self {
        Self::with(&Config::default().with_policy(policy).with_budget(budget.into()))
    }

    pub fn with(config: &Config) -> Self {
        let (sim, runtime) = open(config, &Registry::default());
        Self { sim, runtime, stream: Stream::DEFAULT }
    }

    pub fn streams(&self, count: usize) -> Vec<Stream> {
        (0..count).map(|_| self.runtime.create_stream().unwrap()).collect()
    }

    /// Remaps in so many steps of an empty job that the runtime turns to clearing.
    pub fn turn_to_clearing(&self) {
        let Self { runtime, stream, .. } = self;
        let page = Bytes::kib(4);
        let allocate = |size| runtime.allocate(size, *stream).unwrap().id;
        let free = |&id: &_| runtime.free(id).unwrap();
        for _ in 0..8 {
            let pages = runtime.stats().fast.budget.0 / page.0;
            let all: Vec<_> = (0..pages).map(|_| allocate(page)).collect();
            all.iter().step_by(2).for_each(free);
            [(); 4].map(|()| allocate(page * 2)).iter().for_each(free);
            all.iter().skip(1).step_by(2).for_each(free);
            runtime.trim(Tier::Fast).and(runtime.step()).unwrap();
        }
        assert_eq!(runtime.stats().remaps, 32);
    }

    pub fn assert_nothing_is_left(&self) {
        self.runtime.trim(Tier::Fast).and(self.runtime.trim(Tier::Slow)).unwrap();
        let stats = self.runtime.stats();
        for tier in [&stats.fast, &stats.slow].into_iter().chain(&stats.others) {
            assert_eq!((tier.name, tier.used.current, tier.reserved.current), (tier.name, 0, 0));
        }
        assert_eq!((self.sim.held(), self.sim.faults()), ((Bytes::ZERO, Bytes::ZERO), vec![]));
    }

    pub fn filled(&self, size: Bytes, value: u8) -> Result<Allocation> {
        let object = self.runtime.allocate(size, self.stream)?;
        self.sim.fill(object.addr, size, value, self.stream, kernel_time(size))?;
        Ok(object)
    }

    /// Each layer makes a temporary and saves an output.
    pub fn forward(&self, sizes: &[Bytes]) -> Result<Vec<(Allocation, Bytes)>> {
        let layer = |(index, &size): (usize, &Bytes)| {
            let temporary = self.filled(size * 2, 0)?;
            let output = self.filled(size, index as u8)?;
            self.runtime.free(temporary.id)?;
            let site = self.runtime.site(&format!("op {}", index % 3));
            self.runtime.save(output.id, site, self.stream)?;
            self.runtime.park(output.id)?;
            Ok((output, size))
        };
        sizes.iter().enumerate().map(layer).collect()
    }

    pub fn backward(&self, saved: Vec<(Allocation, Bytes)>) -> Result<()> {
        for (index, (object, size)) in saved.into_iter().enumerate().rev() {
            let addr = self.runtime.fetch(object.id, self.stream)?.addr;
            let gradient = self.filled(size * 3, 1)?;
            let bytes = self.sim.load(addr, size, self.stream, kernel_time(size * 3))?;
            assert!(bytes == vec![index as u8; size.0 as usize], "layer {index} lost its bytes");
            self.runtime.free(gradient.id)?;
            self.runtime.free(object.id)?;
        }
        Ok(())
    }

    /// One step, and its simulated time in seconds.
    pub fn step(&self, sizes: &[Bytes]) -> f64 {
        let began = self.sim.synchronize();
        self.backward(self.forward(sizes).unwrap()).unwrap();
        self.runtime.step().unwrap();
        assert_eq!(self.sim.faults(), [""; 0]);
        (self.sim.synchronize() - began).as_secs_f64()
    }

    /// The time of a step after three others.
    pub fn warm_step(&self, sizes: &[Bytes]) -> f64 {
        (0..4).map(|_| self.step(sizes)).fold(0.0, |_, time| time)
    }
}
