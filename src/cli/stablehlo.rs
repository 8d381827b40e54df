//! `zmlc compile` of StableHLO files, each a bucket of the entry `main`.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use zmlc_runtime::{Role, Shape, Signature, Weights, shapes::Escaped, weights::internal::file};

use super::{arg_names, plugin};
use crate::{ArtifactBuilder, Program};

pub(super) fn import(
    sources: &[PathBuf],
    names: Option<&Path>,
    weights: Option<&Weights>,
    builder: &mut ArtifactBuilder,
) -> Result<()> {
    ensure!(
        weights.is_none() || names.is_some(),
        "--weights needs --arg-names, to say which argument of {} is which weight",
        sources[0].display()
    );
    if let Some(source) = sources.iter().find(|it| it.is_file() && Weights::open(it).is_ok()) {
        bail!(
            "{} holds weights, not a program\n  help: give the model's folder, or give this to --weights with a program as the source",
            source.display()
        );
    }
    let names = names.map(arg_names::read).transpose()?;
    let platform = plugin::cpu()?;
    let (mut programs, mut by_inputs) = (Vec::<Program>::new(), HashMap::new());
    for path in sources {
        let source = path.display();
        let content = file::map(path).with_context(|| format!("cannot open {source}"))?;
        let program = Program::from_stablehlo(content, &platform).map_err(anyhow::Error::from);
        let program = program
            .and_then(|program| match &names {
                Some(names) => arg_names::apply(names, program, weights),
                None => Ok(program),
            })
            .with_context(|| format!("cannot compile {source}"))?;
        let signature = program.signature();
        let clash = |other: &Path| {
            format!("{} and {source} cannot be buckets of one entry", other.display())
        };
        if let Some(first) = programs.first() {
            check_alike(first.signature(), signature).with_context(|| clash(&sources[0]))?;
        }
        let inputs: Vec<Shape> = signature.inputs().map(|input| input.shape.clone()).collect();
        if let Some(other) = by_inputs.insert(inputs, path) {
            bail!("{}: their inputs have the same shapes", clash(other));
        }
        tracing::info!("main{signature}");
        programs.push(program);
    }
    builder.buckets("main", &programs).platform(&platform);
    Ok(())
}

/// Buckets may differ only in the sizes of their inputs and outputs.
fn check_alike(a: &Signature, b: &Signature) -> Result<()> {
    for (what, a, b) in [
        ("argument", a.parameters().len(), b.parameters().len()),
        ("result", a.outputs().len(), b.outputs().len()),
    ] {
        ensure!(a == b, "the first has {a} {what}(s) and the second has {b}");
    }
    let compare = |name: &str, a: &Shape, b: &Shape, may_vary: bool| {
        let alike = if may_vary { (a.dtype(), a.rank()) == (b.dtype(), b.rank()) } else { a == b };
        ensure!(alike, "`{}` is {a} in the first and {b} in the second", Escaped(name));
        Ok(())
    };
    for (a, b) in a.parameters().iter().zip(b.parameters()) {
        compare(&a.name, &a.shape, &b.shape, a.role != Role::Weight)?;
        ensure!(a.role == b.role, "only one of them donates `{}`", Escaped(&a.name));
    }
    let mut outputs = a.outputs().iter().zip(b.outputs());
    outputs.try_for_each(|(a, b)| compare(&a.name, &a.shape, &b.shape, true))
}
