//! The domain `ai.onnx.ml`, as scikit-learn, XGBoost and LightGBM export it.

mod features;
mod linear;
mod trees;

use zmlc_compiler::Tensor;
use zmlc_runtime::{Array, DType, Scalar, Shape};

use super::Operator;
use crate::{
    arrays::Origin,
    call::Call,
    fault::{Result, ensure, refuse},
};

pub(super) const TABLES: &[&[Operator]] =
    &[features::OPERATORS, linear::OPERATORS, trees::OPERATORS];

/// The first input, with one row if it is a vector.
fn rows(n: &Call<'_, '_>) -> Result<Tensor> {
    let x = n.input(0)?;
    ensure!(matches!(x.rank(), 1 | 2), "{x} must have 1 or 2 axes");
    Ok(if x.rank() == 1 { x.unsqueeze(0) } else { x })
}

/// The numbers of the first of these attributes that the node has, which may be a list or a tensor.
fn list(n: &Call<'_, '_>, names: &[&'static str]) -> Result<Vec<Scalar>> {
    let Some((&name, attribute)) = names.iter().find_map(|name| Some((name, n.attribute(name)?)))
    else {
        return Ok(Vec::new());
    };
    match &attribute.tensor {
        Some(tensor) => Ok(n.scope.walk.arrays.borrow_mut().dense(tensor)?.scalars().collect()),
        None if !attribute.texts.is_empty() => {
            refuse!("`{name}` has strings, which are not supported")
        }
        None => n.need(name),
    }
}

fn floats(n: &Call<'_, '_>, names: &[&'static str]) -> Result<Vec<f64>> {
    Ok(list(n, names)?.into_iter().map(Scalar::to_f64).collect())
}

/// An array that follows from the node's attributes. A large one is a weight.
fn stored(n: &Call<'_, '_>, part: &str, array: Array) -> Result<Tensor> {
    let places = Vec::from_iter(n.attributes.iter().map(|it| std::ptr::from_ref(it.1)));
    let (origin, name) = (
        Origin::Computed(format!("{part} {} {places:?}", array.dtype())),
        format!("{}.{part}", n.node.outputs.concat()),
    );
    n.scope.walk.arrays.borrow_mut().value(origin, &name, |_| Ok(array))?.tensor()
}

fn vector(
    n: &Call<'_, '_>,
    part: &str,
    dtype: DType,
    values: &[impl Into<Scalar> + Copy],
) -> Result<Tensor> {
    stored(n, part, Array::from_scalars(Shape::new(dtype, [values.len()]), values.iter().copied())?)
}

/// A classifier's labels.
fn labels(n: &Call<'_, '_>, name: &'static str) -> Result<Vec<Scalar>> {
    list(n, &["classlabels_strings"]).map_err(|mut fault| {
        fault.message += "\n  help: train the model on integer labels";
        fault
    })?;
    list(n, &[name])
}

#[derive(Clone, Copy, PartialEq)]
enum Transform {
    None,
    Softmax,
    Logistic,
    SoftmaxZero,
    Probit,
}

impl Transform {
    /// In the order of their numbers.
    const ALL: [(&str, Transform); 5] = [
        ("NONE", Transform::None),
        ("SOFTMAX", Transform::Softmax),
        ("LOGISTIC", Transform::Logistic),
        ("SOFTMAX_ZERO", Transform::SoftmaxZero),
        ("PROBIT", Transform::Probit),
    ];

    fn of(n: &Call<'_, '_>) -> Result<Transform> {
        n.choice("post_transform", &Transform::ALL)
    }

    /// For rows of scores. ONNX Runtime leaves a single score as it is, but for the probit.
    fn apply(self, scores: Tensor) -> Tensor {
        match self {
            Transform::Probit => std::f64::consts::SQRT_2 * (2.0 * scores - 1.0).erf_inv(),
            _ if scores.size(1) == 1 => scores,
            Transform::None => scores,
            Transform::Softmax => scores.softmax(1),
            Transform::Logistic => scores.sigmoid(),
            Transform::SoftmaxZero => {
                let shares =
                    scores.abs().gt(1e-7).select((scores - scores.max(1).unsqueeze(1)).exp(), 0);
                shares / shares.sum(1).unsqueeze(1)
            }
        }
    }
}
