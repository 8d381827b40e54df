//! `--input`: a file's arrays as the inputs of an entry.

use std::{collections::HashSet, path::Path};

use anyhow::{Result, bail};
use zmlc_runtime::{
    Array, DType, Parameter, Signature, Weights, artifact::Entry, shapes::Escaped, weights::Format,
};

/// The most arrays of a file that a message lists.
const SHOWN: usize = 12;

/// The inputs, each read once, in the order of the signature. That is the bucket's which they fit
/// exactly if there is one, and else that of a bucket with their names.
pub(super) fn read<'a>(
    entry: Entry<'a>,
    path: Option<&Path>,
) -> Result<(&'a Signature, Vec<Array>)> {
    let signatures: Vec<&Signature> = entry.buckets().map(|bucket| bucket.signature()).collect();
    let Some(path) = path else {
        return match signatures.iter().find(|it| it.inputs().next().is_none()) {
            Some(signature) => Ok((signature, Vec::new())),
            None => bail!("the program takes inputs: {}\n  help: add --input FILE", signatures[0]),
        };
    };
    let file = File::open(path)?;
    let misfits = |(signature, keys): &(&Signature, Vec<String>)| {
        let fits = |(input, key): &(&Parameter, &String)| {
            let stored = input.shape.with_dtype(widened(input.shape.dtype()));
            file.arrays.shape(key).is_ok_and(|shape| shape.same_type(&stored))
        };
        signature.inputs().zip(keys).any(|pair| !fits(&pair))
    };
    let named = signatures.iter().filter_map(|&it| Some((it, file.keys(it).ok()?)));
    let (signature, keys) = match named.min_by_key(misfits) {
        Some(found) => found,
        None => (signatures[0], file.keys(signatures[0])?),
    };

    let used: HashSet<&str> = keys.iter().map(String::as_str).collect();
    for (name, _) in file.arrays.iter().filter(|(name, _)| !used.contains(name)) {
        tracing::warn!("the program has no input `{}`, so it is ignored", Escaped(name));
    }
    let read = |(input, key): (&Parameter, &String)| narrow(file.arrays.read(key)?, input);
    Ok((signature, signature.inputs().zip(&keys).map(read).collect::<Result<_>>()?))
}

struct File {
    arrays: Weights,
    /// The key of a `.npy` file's array, which has no name of its own.
    nameless: Option<String>,
}

impl File {
    fn open(path: &Path) -> Result<File> {
        let arrays = Weights::open(path)?;
        let stem = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let is_npy =
            arrays.format() == Some(Format::NumPy) && arrays.len() == 1 && arrays.contains(&stem);
        Ok(File { arrays, nameless: is_npy.then_some(stem) })
    }

    /// An input answers to its name, to `argN` by its position among all parameters, and to
    /// `arr_N`, as `numpy.savez` counts, by its position among the inputs.
    fn keys(&self, signature: &Signature) -> Result<Vec<String>> {
        let names: HashSet<&str> = signature.inputs().map(|input| input.name.as_str()).collect();
        match (&self.nameless, names.len()) {
            (Some(key), 1) => return Ok(vec![key.clone()]),
            (Some(_), count @ 2..) => bail!(
                "{} holds one array, but the program takes {count}: {signature}\n  help: save them together with `numpy.savez`",
                self.arrays.origin()
            ),
            _ => {}
        }
        let parameters = signature.parameters().iter().enumerate();
        let inputs = parameters.filter(|(_, input)| input.role.is_input()).enumerate();
        let key = |(index, (position, input)): (usize, (usize, &Parameter))| {
            let aliases = [format!("arg{position}"), format!("arr_{index}")];
            let aliases = aliases.into_iter().filter(|alias| !names.contains(alias.as_str()));
            let mut keys = std::iter::once(input.name.clone()).chain(aliases);
            keys.find(|key| self.arrays.contains(key)).ok_or_else(|| self.lacks(input, signature))
        };
        inputs.map(key).collect()
    }

    fn lacks(&self, input: &Parameter, signature: &Signature) -> anyhow::Error {
        let held = self.arrays.iter().take(SHOWN);
        let held: Vec<String> =
            held.map(|(name, shape)| format!("{}: {shape}", Escaped(name))).collect();
        anyhow::anyhow!(
            "{} has no input `{}`\n  it holds:          ({})\n  the program takes: {signature}",
            self.arrays.origin(),
            Escaped(&input.name),
            held.join(", ")
        )
    }
}

/// No file format has 4-bit integers, so they travel as 8-bit ones.
fn widened(dtype: DType) -> DType {
    match dtype {
        DType::I4 => DType::I8,
        DType::U4 => DType::U8,
        other => other,
    }
}

fn narrow(array: Array, input: &Parameter) -> Result<Array> {
    let wanted = input.shape.dtype();
    match array.dtype() != wanted && array.dtype() == widened(wanted) {
        true => Ok(Array::from_scalars(array.shape().with_dtype(wanted), array.scalars())?),
        false => Ok(array),
    }
}
