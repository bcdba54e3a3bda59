//! What a Triton kernel does to its arguments, from the text of its intermediate code.

use rustc_hash::{FxHashMap, FxHashSet};

/// Triton's own operations that give the same bits each time, and reach memory only by `tt.load` and
/// `tt.store`. `tt.dot` is left out because the cost of a rebuild is reckoned from bytes alone.
const PLAIN: &str = "func return load store addptr make_tensor_ptr advance splat unsplat broadcast \
    expand_dims reshape trans cat join split gather make_range get_program_id get_num_programs \
    reduce reduce.return scan scan.return bitcast fp_to_fp clampf precise_sqrt precise_divf mulhiui \
    assert";
const PLAIN_FAMILIES: [&str; 5] =
    ["arith.", "math.", "ub.poison", "gpu.barrier", "llvm.intr.assume"];
const CONTROL_FLOW: [&str; 3] = ["scf.", "cf.", "^"];
const POINTER: &str = "!tt.ptr<";
/// A stand-in name for all the values that a loop or a branch passes on.
const PASSED_ON: &str = "";

/// For each of the kernel's pointer arguments, whether the kernel may write through it. `None` unless the
/// kernel is known to be deterministic and to reach no other memory.
pub(crate) fn written_pointers(code: &str) -> Option<Vec<bool>> {
    let (mut arguments, mut written) = (None, Vec::new());
    let mut origins: FxHashMap<&str, Vec<&str>> = FxHashMap::default();
    for line in code.lines().map(str::trim) {
        if line.is_empty() || line.starts_with(['#', '}']) || line.starts_with("module") {
            continue;
        }
        let (results, rest) =
            if line.starts_with('%') { line.split_once(" = ")? } else { ("", line) };
        let name = rest.trim_start_matches('"').split([' ', '"', '(']).next()?;
        let is_control = CONTROL_FLOW.iter().any(|it| name.starts_with(it));
        if !(is_control || is_plain(name, rest)) || line.contains("!tt.ptr<!tt.ptr") {
            return None;
        }
        match name {
            "tt.func" if arguments.replace(pointers_among(rest)).is_some() => return None,
            "tt.store" => written.push(values(rest).next()?),
            "tt.func" | "tt.load" => {}
            _ if !line.contains(POINTER) => {}
            _ if is_control => values(line).for_each(|value| {
                origins.entry(value).or_default().push(PASSED_ON);
                origins.entry(PASSED_ON).or_default().push(value);
            }),
            _ => values(results).for_each(|it| origins.entry(it).or_default().extend(values(rest))),
        }
    }
    let mut reached = FxHashSet::default();
    while let Some(value) = written.pop() {
        if reached.insert(value) {
            written.extend(origins.get(value).into_iter().flatten());
        }
    }
    Some(arguments?.iter().map(|argument| reached.contains(argument)).collect())
}

fn is_plain(name: &str, line: &str) -> bool {
    match name.strip_prefix("tt.") {
        Some("extern_elementwise") => line.contains("pure = true") && !line.contains(POINTER),
        Some(name) => PLAIN.split_whitespace().any(|plain| plain == name),
        None => PLAIN_FAMILIES.iter().any(|family| name.starts_with(family)),
    }
}

fn name_at(text: &str) -> &str {
    text.split(|it: char| !it.is_alphanumeric() && !"_$.-".contains(it)).next().unwrap_or(text)
}

fn values(text: &str) -> impl Iterator<Item = &str> {
    text.split('%').skip(1).map(name_at)
}

fn pointers_among(signature: &str) -> Vec<&str> {
    signature.split('%').skip(1).filter(|it| it.contains(POINTER)).map(name_at).collect()
}
