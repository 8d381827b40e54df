//! Einstein summation, by naming each axis after its letter.

use super::sizes::agreed;
use std::collections::BTreeMap;

use zmlc_runtime::{Dim, Shape};

use super::kinds::{Kind, same_dtype};
use crate::{
    Tensor,
    error::{Fault, ensure, refuse},
    trace::site::op,
};

/// NumPy's `einsum`: letters label axes by position, `...` stands for leading or trailing ones, and
/// size 1 broadcasts. Without `->`, the result has the letters that occur once, in alphabetical order.
///
/// Operands are multiplied from left to right. An axis keeps its name unless that would clash.
#[doc = example!(
    einsum("ij,j->i", [Tensor::new([[1, 2], [3, 4]]), Tensor::new([10, 1])]) => "[12, 34]",
    einsum("ii", [Tensor::new([[1, 2], [3, 4]])]) => "5"
)]
#[track_caller]
pub fn einsum(equation: &str, operands: impl IntoIterator<Item = Tensor>) -> Tensor {
    let operands: Vec<Tensor> = operands.into_iter().collect();
    op("einsum", &operands, || {
        let equation: String = equation.split_whitespace().collect();
        let (inputs, output) = equation
            .split_once("->")
            .map_or((&*equation, None), |(inputs, output)| (inputs, Some(output)));
        let terms: Vec<&str> = inputs.split(',').collect();
        ensure!(
            terms.len() == operands.len(),
            "`{equation}` has {} operands, but {} were given",
            terms.len(),
            operands.len()
        );
        same_dtype(&operands).and(Kind::Number.check(operands[0].dtype()))?;
        let terms: Vec<Vec<String>> = terms
            .iter()
            .zip(&operands)
            .map(|(term, operand)| labels(term, Err(operand.rank())))
            .collect::<Result<_, _>>()?;
        let dims = sizes(&terms, &operands)?;
        let output = output_labels(output, &terms, &dims)?;

        let mut product: Option<Tensor> = None;
        for (index, (term, &operand)) in terms.iter().zip(&operands).enumerate() {
            let needed = |label: &str| {
                output.iter().chain(terms[index + 1..].iter().flatten()).any(|later| later == label)
            };
            let spent =
                |tensor: Tensor| names(tensor).filter(|label| !needed(label)).collect::<Vec<_>>();
            let mut next = labelled(operand, term, &dims);
            if let Some(left) = product {
                next = left.dot(
                    next,
                    spent(left)
                        .into_iter()
                        .filter(|label| next.shape.position(label).is_some())
                        .collect::<Vec<_>>(),
                );
            }
            product = Some(
                Some(spent(next))
                    .filter(|axes| !axes.is_empty())
                    .map_or(next, |axes| next.sum(axes)),
            );
        }
        let result = product
            .unwrap_or(operands[0])
            .transpose(output.iter().map(String::as_str).collect::<Vec<_>>());
        let mut named: Vec<Dim> = Vec::new();
        for dim in output.iter().map(|label| &dims[label]) {
            named.push(dim.with_name(
                dim.name().filter(|&name| named.iter().all(|earlier| earlier.name() != Some(name))),
            ));
        }
        result.reshaped(Shape::new(result.dtype(), named))
    })
}

fn names(tensor: Tensor) -> impl Iterator<Item = &'static str> {
    tensor.shape.dims().iter().filter_map(Dim::name)
}

/// One label for each axis. Those of `...` are `.0`, `.1`, ... from the right. `hidden` is their
/// number, or else the rank that they make up.
fn labels(term: &str, hidden: Result<usize, usize>) -> Result<Vec<String>, Fault> {
    let (front, back) = term.split_once("...").unwrap_or((term, ""));
    if let Some(odd) = front.chars().chain(back.chars()).find(|c| !c.is_ascii_alphabetic()) {
        refuse!("`{term}` has `{odd}` where a letter should be");
    }
    let (letters, dotted) = (front.len() + back.len(), term.contains("..."));
    if let Err(rank) = hidden {
        ensure!(
            letters == rank || (dotted && letters < rank),
            "`{term}` does not fit an operand of {rank} axes"
        );
    }
    let hidden = if dotted { hidden.unwrap_or_else(|rank| rank - letters) } else { 0 };
    let dots = (0..hidden).rev().map(|i| format!(".{i}"));
    Ok(front.chars().map(String::from).chain(dots).chain(back.chars().map(String::from)).collect())
}

/// Each label's size, with the first name that an operand has for it.
fn sizes(terms: &[Vec<String>], operands: &[Tensor]) -> Result<BTreeMap<String, Dim>, Fault> {
    let mut dims = BTreeMap::new();
    for (label, dim) in
        terms.iter().zip(operands).flat_map(|(term, operand)| term.iter().zip(operand.shape.dims()))
    {
        let known: &mut Dim = dims.entry(label.clone()).or_insert_with(|| dim.clone());
        let size = match (known.extent(), dim.extent()) {
            (one, other) | (other, one) if one == 1 => other,
            (a, b) => agreed(a, b, || {
                format!(
                    "`{}` has the sizes {a} and {b}",
                    if label.starts_with('.') { "..." } else { label }
                )
            })?,
        };
        *known = Dim::from(size).with_name(known.name().or(dim.name()));
    }
    Ok(dims)
}

fn output_labels(
    given: Option<&str>,
    terms: &[Vec<String>],
    dims: &BTreeMap<String, Dim>,
) -> Result<Vec<String>, Fault> {
    let lone = |label: &&String| {
        !label.starts_with('.')
            && terms.iter().flatten().filter(|other| other == label).count() == 1
    };
    let implied = dims.keys().filter(lone).fold("...".to_owned(), |text, label| text + label);
    let output = labels(
        given.unwrap_or(&implied),
        Ok(dims.keys().filter(|label| label.starts_with('.')).count()),
    )?;
    for (index, label) in output.iter().enumerate() {
        ensure!(dims.contains_key(label), "`{label}` is in the result but in no operand");
        ensure!(!output[..index].contains(label), "`{label}` is in the result twice");
    }
    Ok(output)
}

/// `operand` at full size, with each axis named after its label and repeated labels taken diagonally.
fn labelled(operand: Tensor, term: &[String], dims: &BTreeMap<String, Dim>) -> Tensor {
    let mut term: Vec<&str> = term.iter().map(String::as_str).collect();
    let mut tensor = operand
        .unnamed()
        .broadcast_to(&Shape::new(operand.dtype(), term.iter().map(|&label| dims[label].extent())));
    for axis in (0..term.len()).rev() {
        if let Some(first) = term[..axis].iter().position(|&label| label == term[axis]) {
            tensor = tensor.diagonal(first, axis);
            term.remove(axis);
        }
    }
    tensor.named(term)
}
