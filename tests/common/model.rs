//! A checkpointed model of bound objects. Sizes are in units of 4 KiB, and times in the link's time for
//! one unit.

use std::time::Duration;

use halomem::{Bytes, Kind, ObjectId};

use super::tensors::Tensors;
use super::{Job, LINK};

pub struct Model {
    pub weights: Vec<ObjectId>,
    gradients: Vec<Option<ObjectId>>,
    state: Vec<[ObjectId; 2]>,
    pub tensors: Tensors,
    shape: Shape,
}

#[derive(Clone, Copy)]
pub struct Shape {
    /// The sizes of one layer's weights.
    pub weights: &'static [u64],
    pub layers: usize,
    pub trains: bool,
    pub passes: usize,
    /// The time of a forward through one unit of weights.
    pub forward: f64,
    /// Held at the end of a forward.
    pub logits: u64,
    /// If something writes the gradients before the update, whether their owner says so.
    pub clips: Option<bool>,
}

pub const UNIT: Bytes = Bytes::kib(4);

impl Model {
    pub fn new(job: &Job, shape: Shape) -> Self {
        let mut tensors = Tensors::default();
        let sizes = shape.weights.iter().cycle().take(shape.layers * shape.weights.len());
        let weights: Vec<_> =
            sizes.map(|&units| tensors.add(job, UNIT * units, Kind::Parameter).unwrap()).collect();
        Self { gradients: vec![None; weights.len()], weights, state: vec![], tensors, shape }
    }

    fn size(&self, index: usize) -> Bytes {
        self.tensors.known[&self.weights[index]].1
    }

    fn compute(&mut self, job: &Job, index: usize, forwards: f64) {
        self.tensors.switch(job, &[(self.weights[index], false)]);
        let temporary = job.runtime.allocate(UNIT * 5, job.stream).unwrap().id;
        let seconds = forwards * self.shape.forward * self.size(index).0 as f64 / LINK.0 as f64;
        self.tensors.read(job, self.weights[index], Duration::from_secs_f64(seconds));
        job.runtime.free(temporary).unwrap();
    }

    pub fn pass(&mut self, job: &Job) {
        (0..self.weights.len()).for_each(|index| self.compute(job, index, 1.0));
        let logits = job.runtime.allocate(UNIT * self.shape.logits, job.stream).unwrap().id;
        self.tensors.settle(job);
        job.runtime.free(logits).unwrap();
        for index in (0..self.weights.len()).rev() {
            self.compute(job, index, if self.shape.trains { 3.0 } else { 2.0 });
            if let Some(gradient) = self.gradients[index] {
                self.tensors.switch(job, &[(gradient, true)]);
                self.tensors.write(job, gradient);
            } else if self.shape.trains {
                self.gradients[index] =
                    Some(self.tensors.add(job, self.size(index), Kind::Gradient).unwrap());
            }
        }
        self.tensors.settle(job);
    }

    pub fn update(&mut self, job: &Job) {
        for &gradient in self.gradients.iter().flatten().filter(|_| self.shape.clips.is_some()) {
            if self.shape.clips == Some(true) {
                self.tensors.switch(job, &[(gradient, true)]);
            }
            self.tensors.write(job, gradient);
        }
        for index in 0..self.weights.len() {
            let Some(gradient) = self.gradients[index] else { continue };
            let mut written = vec![self.weights[index]];
            written.extend(self.state.get(index).into_iter().flatten());
            let uses = written.iter().map(|&id| (id, true)).chain([(gradient, false)]);
            self.tensors.switch(job, &uses.collect::<Vec<_>>());
            self.tensors.read(job, gradient, Duration::ZERO);
            written.into_iter().for_each(|id| self.tensors.write(job, id));
            if self.state.len() == index {
                let size = self.size(index);
                self.state
                    .push([(); 2].map(|()| self.tensors.add(job, size, Kind::State).unwrap()));
            }
        }
        self.tensors.settle(job);
        job.runtime.step().unwrap();
        for gradient in self.gradients.iter_mut().filter_map(Option::take) {
            self.tensors.read(job, gradient, Duration::ZERO);
            job.runtime.free(gradient).unwrap();
        }
    }
}
