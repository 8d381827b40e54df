//! Scalers and encoders.

use zmlc_compiler::{Tensor, ops::rules};
use zmlc_runtime::{DType, Scalar};

use super::{floats, list, rows, vector};
use crate::{
    call::Call,
    fault::{Result, ensure, refuse},
    ops::{
        Operator, one,
        sizes::{sizes, volume},
    },
};

pub(super) const OPERATORS: &[Operator] = &[
    one("ArrayFeatureExtractor", "", |n| {
        let [x, indices] = n.first()?;
        Ok(if x.rank() == 1 { x.unsqueeze(0) } else { x }
            .take(-1, indices.flatten().check_index(x.size(-1))))
    }),
    one("Binarizer", "threshold", |n| {
        let x = n.input(0)?;
        Ok(x.gt(n.or("threshold", 0f64)?).convert(x.dtype()))
    }),
    one("FeatureVectorizer", "inputdimensions", |n| {
        let (all, widths) = (n.all()?, n.need::<Vec<usize>>("inputdimensions")?);
        ensure!(
            all.len() == widths.len(),
            "it has {} sizes for {} inputs",
            widths.len(),
            all.len()
        );
        let part = |(x, width): (Tensor, usize)| {
            let x = if x.rank() > 1 { x } else { x.flatten().unsqueeze(0) }.convert(DType::F32);
            let own = volume(&sizes(x)[1..]);
            x.reshape([x.size(0), own]).pad(1, 0, -own + width, 0)
        };
        Ok(Tensor::concat(all.into_iter().zip(widths).map(part), 1))
    }),
    one(
        "Imputer",
        "imputed_value_floats imputed_value_int64s replaced_value_float replaced_value_int64",
        |n| {
            let x = n.input(0)?;
            let [imputed, replaced] = if x.dtype().is_float() {
                ["imputed_value_floats", "replaced_value_float"]
            } else {
                ["imputed_value_int64s", "replaced_value_int64"]
            };
            let replaced = Tensor::scalar(n.or(replaced, Scalar::Int(0))?, x.dtype());
            Ok(is_same(x, replaced)
                .select(vector(n, "imputed", x.dtype(), &list(n, &[imputed])?)?, x))
        },
    ),
    one(
        "LabelEncoder",
        "classes_strings default_float default_int64 default_string default_tensor keys_floats keys_int64s keys_strings keys_tensor \
         values_floats values_int64s values_strings values_tensor",
        encode,
    ),
    one("Normalizer", "norm", |n| {
        let x = rows(n)?.convert(DType::F32);
        let norm = n
            .choice("norm", &[("MAX", x.max(1)), ("L1", x.abs().sum(1)), ("L2", x.norm(1))])?
            .unsqueeze(1);
        Ok(norm.eq(0).select(x, x / norm).reshape(n.shape(0)?.dims()))
    }),
    one("OneHotEncoder", "cats_int64s cats_strings zeros", |n| {
        let categories =
            vector(n, "categories", DType::I64, &list(n, &["cats_strings", "cats_int64s"])?)?;
        let hot = n.input(0)?.convert(DType::I64).unsqueeze(-1).eq(categories);
        if !n.or("zeros", true)? {
            rules::at_most(1, hot.any(-1).all(..).to_sizes()[0], || {
                "a value is none of its categories".into()
            });
        }
        Ok(hot.convert(DType::F32))
    }),
    one("Scaler", "offset scale", |n| {
        let x = n.input(0)?;
        let x = if x.dtype() == DType::F64 { x } else { x.convert(DType::F32) };
        let [offset, scale] =
            ["offset", "scale"].map(|name| vector(n, name, x.dtype(), &floats(n, &[name])?));
        Ok(((x - offset?) * scale?).convert(DType::F32))
    }),
    // There are no maps. Each row has the values in the order of the labels.
    one("ZipMap", "classlabels_int64s classlabels_strings", rows),
];

/// NaN equals itself.
fn is_same(a: Tensor, b: Tensor) -> Tensor {
    if a.dtype().is_float() { a.eq(b) | (a.is_nan() & b.is_nan()) } else { a.eq(b) }
}

fn encode(n: &Call<'_, '_>) -> Result<Tensor> {
    let x = n.input(0)?;
    let keys =
        list(n, &["classes_strings", "keys_strings", "keys_int64s", "keys_floats", "keys_tensor"])?;
    let mut values =
        list(n, &["values_strings", "values_int64s", "values_floats", "values_tensor"])?;
    let dtype = match n.attribute("values_tensor").and_then(|it| it.tensor.as_ref()) {
        Some(tensor) => crate::dtype::dtype(tensor.data_type)?,
        None if n.attribute("values_floats").is_some() => DType::F32,
        None => DType::I64,
    };
    let (name, default) = if dtype.is_float() {
        ("default_float", Scalar::Float(-0.0))
    } else {
        ("default_int64", Scalar::Int(-1))
    };
    if keys.len() != values.len() || keys.is_empty() {
        refuse!("it has {} keys and {} values", keys.len(), values.len());
    }
    values.push(list(n, &["default_tensor", name])?.first().copied().unwrap_or(default));
    let matches = is_same(x.unsqueeze(-1), vector(n, "keys", x.dtype(), &keys)?);
    let first = matches.select(Tensor::arange(keys.len(), DType::I32), keys.len()).min(-1);
    Ok(vector(n, "values", dtype, &values)?.take(0, first))
}
