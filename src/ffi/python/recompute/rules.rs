//! The rules of `_torch/recompute/operators.py`, looked up once for each class of nodes.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyInt, PyString, PyTuple, PyType};
use rustc_hash::FxHashMap;

use super::adapter;

/// By the address of the class, which is kept alive, and the number of edges.
type Rules = FxHashMap<(usize, usize), (Py<PyType>, Option<Arc<Rule>>)>;
static RULES: Mutex<Option<Rules>> = Mutex::new(None);

pub(super) struct Rule {
    pub name: String,
    pub call: Py<PyAny>,
    pub edges: Vec<TensorName>,
    pub takes_list: bool,
    pub constants: Vec<TensorName>,
    /// The other arguments that nodes save, each with its attribute.
    saved: Vec<(Py<PyString>, Py<PyString>)>,
    /// Adds those that they don't.
    complete: Option<Py<PyAny>>,
}

impl Rule {
    /// A node's arguments that are not tensors.
    pub fn others<'py>(&self, node: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
        let arguments = PyDict::new(node.py());
        for (keyword, attribute) in &self.saved {
            arguments.set_item(keyword, signed(node.getattr(attribute)?)?)?;
        }
        if let Some(complete) = &self.complete {
            complete.call1(node.py(), (node, &arguments))?;
        }
        Ok(arguments)
    }
}

/// Nodes give negative integers as unsigned ones.
fn signed(value: Bound<'_, PyAny>) -> PyResult<Bound<'_, PyAny>> {
    let py = value.py();
    if let Ok(tuple) = value.cast_exact::<PyTuple>() {
        let items: Vec<_> = tuple.iter().map(signed).collect::<PyResult<_>>()?;
        return PyTuple::new(py, items).map(Bound::into_any);
    }
    match value.cast_exact::<PyInt>().ok().and_then(|int| int.extract::<u64>().ok()) {
        Some(bits) => (bits as i64).into_bound_py_any(py),
        None => Ok(value),
    }
}

pub(super) struct TensorName {
    pub keyword: Py<PyString>,
    /// The attribute under which nodes save it, if they do.
    pub slot: Option<Py<PyString>>,
}

pub(super) fn for_node(node: &Bound<'_, PyAny>, edges: usize) -> PyResult<Option<Arc<Rule>>> {
    let kind = node.get_type();
    let key = (kind.as_ptr() as usize, edges);
    if let Some((_, rule)) = RULES.lock().get_or_insert_default().get(&key) {
        return Ok(rule.clone());
    }
    let rule = adapter().rule_for.bind(node.py()).call1((&kind, edges))?;
    let rule = (!rule.is_none()).then(|| read(&rule, &kind).map(Arc::new)).transpose()?;
    let _old = RULES.lock().get_or_insert_default().insert(key, (kind.unbind(), rule.clone()));
    Ok(rule)
}

fn read(rule: &Bound<'_, PyAny>, kind: &Bound<'_, PyType>) -> PyResult<Rule> {
    let interned = |text: &str| PyString::intern(rule.py(), text).unbind();
    let names = |field| rule.getattr(field)?.extract::<Vec<String>>();
    let tensor = |name: &String| {
        let slot = interned(&format!("_raw_saved_{name}"));
        Ok(TensorName { keyword: interned(name), slot: kind.hasattr(&slot)?.then_some(slot) })
    };
    let tensors = |field| -> PyResult<_> { names(field)?.iter().map(tensor).collect() };
    let other = |name: &String| (interned(name), interned(&format!("_saved_{name}")));
    Ok(Rule {
        name: rule.getattr("name")?.extract()?,
        call: rule.getattr("call")?.unbind(),
        edges: tensors("edges")?,
        takes_list: rule.getattr("takes_list")?.extract()?,
        constants: tensors("constants")?,
        saved: names("saved")?.iter().map(other).collect(),
        complete: rule.getattr("complete")?.extract()?,
    })
}
