//! The rules of `_torch/recompute/operators.py`, looked up once for each class of nodes.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyString, PyType};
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
    /// Gives a node's other arguments, if there are any.
    pub others: Option<Py<PyAny>>,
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
    let tensor = |name: &String| {
        let slot = PyString::intern(rule.py(), &format!("_raw_saved_{name}"));
        let keyword = PyString::intern(rule.py(), name).unbind();
        Ok(TensorName { keyword, slot: kind.hasattr(&slot)?.then(|| slot.unbind()) })
    };
    let tensors = |field| -> PyResult<_> {
        rule.getattr(field)?.extract::<Vec<String>>()?.iter().map(tensor).collect()
    };
    let has_others = rule.getattr("saved")?.is_truthy()? || !rule.getattr("complete")?.is_none();
    Ok(Rule {
        name: rule.getattr("name")?.extract()?,
        call: rule.getattr("call")?.unbind(),
        edges: tensors("edges")?,
        takes_list: rule.getattr("takes_list")?.extract()?,
        constants: tensors("constants")?,
        others: has_others.then(|| rule.getattr("others").map(Bound::unbind)).transpose()?,
    })
}
