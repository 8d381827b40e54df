//! `--arg-names`: which arguments of a StableHLO file are weights, and what the others are called.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use zmlc_runtime::{
    Weights,
    shapes::Escaped,
    weights::internal::{file, nearest},
};

use crate::Program;

pub(super) enum Name {
    /// `null`: an input that keeps its `argN`.
    Default,
    /// A string: a weight if the file has one of this name, otherwise an input.
    Either(String),
    /// `{"input": "x"}`.
    Input(String),
}

pub(super) fn read(path: &Path) -> Result<Vec<Name>> {
    let parse = || -> Result<Vec<Name>> {
        let Value::Array(items) = serde_json::from_str(&file::text(&std::fs::read(path)?)?)? else {
            bail!("it must be a JSON array")
        };
        let name = |(index, item): (usize, Value)| match (&item, item.get("input")) {
            (Value::Null, _) => Ok(Name::Default),
            (Value::String(name), _) => Ok(Name::Either(name.clone())),
            (_, Some(Value::String(name))) => Ok(Name::Input(name.clone())),
            _ => bail!("item {index} must be a string, null or {{\"input\": NAME}}"),
        };
        items.into_iter().enumerate().map(name).collect()
    };
    parse().with_context(|| format!("cannot read the argument names in {}", path.display()))
}

pub(super) fn apply(
    names: &[Name],
    program: Program,
    weights: Option<&Weights>,
) -> Result<Program> {
    let parameters = program.signature().parameters().to_vec();
    ensure!(
        names.len() == parameters.len(),
        "--arg-names has {} names, but the program has {} arguments\n  \
         help: JAX drops the arguments that a function does not use; keep only the names at `module_kept_var_idx`",
        names.len(),
        parameters.len()
    );
    let (mut stored, mut inputs, mut unmatched) = (Vec::new(), Vec::new(), Vec::new());
    for (name, parameter) in names.iter().zip(&parameters) {
        match name {
            Name::Either(name) if weights.is_some_and(|weights| weights.contains(name)) => {
                stored.push((&parameter.name, name))
            }
            Name::Either(name) => {
                unmatched.push((name, &parameter.shape));
                inputs.push(name);
            }
            Name::Input(name) => inputs.push(name),
            Name::Default => inputs.push(&parameter.name),
        }
    }
    let program = program.with_weights(stored.iter().copied())?.with_input_names(inputs)?;
    let Some(weights) = weights else { return Ok(program) };

    // A name that the file lacks is taken as an input, which must not hide a mistake.
    let unused = program.unused_weights(weights);
    let parent = |name: &'_ str| name.rfind(['.', '/']).map(|at| name[..at].to_owned());
    for (name, shape) in unmatched {
        let fits =
            |leftover: &String| weights.shape(leftover).is_ok_and(|found| found.same_type(shape));
        let has_sibling = parent(name).is_some()
            && stored.iter().any(|(_, weight)| parent(weight) == parent(name));
        if stored.is_empty() || has_sibling || unused.iter().any(fits) {
            let near: Vec<String> = nearest(name, weights.iter().map(|(name, _)| name))
                .iter()
                .map(|name| format!("`{}`", Escaped(name)))
                .collect();
            bail!(
                "no weight `{0}` in {1}\n  nearest names: {2}\n  help: if it is an input, write {{\"input\": \"{0}\"}} in --arg-names",
                Escaped(name),
                weights.origin(),
                near.join(", ")
            );
        }
    }
    Ok(program)
}
