//! A straight line of operator calls.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyTuple};
use rustc_hash::FxHasher;
use smallvec::SmallVec;

/// A tensor in a program: the index of the step that gives it.
pub(super) type Value = usize;

/// Sizes, strides and the offset in the storage.
pub(super) type Geometry = (Vec<i64>, Vec<i64>, i64);

pub(super) fn geometry_of(tensor: &Bound<'_, PyAny>) -> PyResult<Geometry> {
    let py = tensor.py();
    Ok((
        tensor.getattr(intern!(py, "shape"))?.extract()?,
        tensor.call_method0(intern!(py, "stride"))?.extract()?,
        tensor.call_method0(intern!(py, "storage_offset"))?.extract()?,
    ))
}

pub(super) enum Operand {
    One(Value),
    List(Vec<Value>),
}

impl Operand {
    fn values(&self) -> &[Value] {
        match self {
            Self::One(value) => std::slice::from_ref(value),
            Self::List(values) => values,
        }
    }
}

/// By their keywords.
pub(super) type Operands = SmallVec<[(Py<PyString>, Operand); 3]>;

pub(super) struct Call {
    pub function: Py<PyAny>,
    /// Its other arguments.
    pub keywords: Py<PyDict>,
    pub tensors: Operands,
    /// Which of its results is meant, if it has several.
    pub output: usize,
}

pub(super) enum Step {
    /// The next of the inputs, or another view of its storage.
    Input(Option<Geometry>),
    Constant(Py<PyAny>),
    Call(Call),
}

/// Its last step gives the result.
#[derive(Default)]
pub(super) struct Program {
    /// Each with the last one that reads it.
    steps: Vec<(Step, Value)>,
}

/// A program that is being written.
#[derive(Default)]
pub(super) struct Draft<'py> {
    pub program: Program,
    /// The saved tensors that it starts from.
    pub inputs: Vec<Bound<'py, PyAny>>,
    /// Of its operators.
    pub hasher: FxHasher,
}

impl Program {
    pub fn push(&mut self, step: Step) -> Value {
        let value = self.steps.len();
        if let Step::Call(call) = &step {
            for &read in call.tensors.iter().flat_map(|(_, operand)| operand.values()) {
                self.steps[read].1 = value;
            }
        }
        self.steps.push((step, Value::MAX));
        value
    }

    pub fn ends_in_a_call(&self) -> bool {
        matches!(self.steps.last(), Some((Step::Call(_), _)))
    }

    pub fn run<'py>(
        &self,
        py: Python<'py>,
        inputs: Vec<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (none, mut inputs) = (|| py.None().into_bound(py), inputs.into_iter());
        let mut values = Vec::with_capacity(self.steps.len());
        for (index, (step, _)) in self.steps.iter().enumerate() {
            let value = match step {
                Step::Input(None) => inputs.next().unwrap_or_else(none),
                Step::Input(Some((sizes, strides, offset))) => {
                    let whole = inputs.next().unwrap_or_else(none);
                    whole.call_method1(intern!(py, "as_strided"), (sizes, strides, offset))?
                }
                Step::Constant(tensor) => tensor.bind(py).clone(),
                Step::Call(call) => {
                    let result = call.run(py, &values)?;
                    let read = call.tensors.iter().flat_map(|(_, operand)| operand.values());
                    read.filter(|&&read| self.steps[read].1 == index)
                        .for_each(|&spent| values[spent] = none());
                    result
                }
            };
            values.push(value);
        }
        Ok(values.pop().unwrap_or_else(none))
    }
}

impl Call {
    fn run<'py>(
        &self,
        py: Python<'py>,
        values: &[Bound<'py, PyAny>],
    ) -> PyResult<Bound<'py, PyAny>> {
        let keywords = self.keywords.bind(py).copy()?;
        for (name, operand) in &self.tensors {
            match operand {
                Operand::One(value) => keywords.set_item(name, &values[*value])?,
                Operand::List(list) => {
                    keywords.set_item(name, PyList::new(py, list.iter().map(|&it| &values[it]))?)?
                }
            }
        }
        let result = self.function.bind(py).call((), Some(&keywords))?;
        let has_several = result.is_instance_of::<PyTuple>() || result.is_instance_of::<PyList>();
        if has_several { result.get_item(self.output) } else { Ok(result) }
    }
}
