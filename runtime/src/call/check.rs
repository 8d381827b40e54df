//! Faults that show only at run time, such as an index past its table.
//!
//! The values of an input are checked here, before the call. A program checks all others itself,
//! and reports the first that fails in a result after its outputs: the flag.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use zmlc_shape::Escaped;

use crate::{
    DType, Error, Result, Scalar, Shape, Signature, call::arg::Given, pjrt::RawBuffer, shape,
};

/// What each of some integers must be.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Rule {
    /// A position in a table.
    Index {
        /// The table's size.
        size: u64,
        /// Whether a negative one counts from the end.
        from_end: bool,
    },
    /// From 0 to this number.
    Length(u64),
    /// Not zero.
    Divisor,
    /// Not negative. The check's `op` says what that stands for.
    Requirement,
    /// At most the limit on sizes that have no bound. A program with a higher one may serve.
    Limit(u64),
}

impl Rule {
    /// The values that it admits, unless it is a divisor's.
    pub fn range(self) -> Option<RangeInclusive<i128>> {
        match self {
            Rule::Index { size, from_end } => {
                Some(if from_end { -i128::from(size) } else { 0 }..=i128::from(size) - 1)
            }
            Rule::Length(most) => Some(0..=most.into()),
            Rule::Requirement => Some(0..=i64::MAX.into()),
            Rule::Limit(most) => Some(i64::MIN.into()..=most.into()),
            Rule::Divisor => None,
        }
    }

    /// The first of these integers that it does not admit.
    pub fn violation(self, dtype: DType, bytes: &[u8]) -> Option<i128> {
        let range = self.range();
        let is_wrong = |value: &i128| range.as_ref().map_or(*value == 0, |it| !it.contains(value));
        match dtype {
            DType::I32 => {
                bytes.as_chunks().0.iter().map(|&it| i32::from_le_bytes(it).into()).find(is_wrong)
            }
            DType::I64 => {
                bytes.as_chunks().0.iter().map(|&it| i64::from_le_bytes(it).into()).find(is_wrong)
            }
            _ => bytes.chunks(dtype.size()).find_map(|it| match Scalar::decode(dtype, it) {
                Scalar::Int(value) => Some(value).filter(is_wrong),
                Scalar::Bool(value) => Some(value.into()).filter(is_wrong),
                _ => None,
            }),
        }
    }
}

/// A rule that some of a program's values must keep, or else its call fails.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Check {
    /// The op that has the rule, and its place in the source.
    pub op: String,
    /// The rule.
    pub rule: Rule,
    /// The position among the parameters of the input that holds the values. Without one, the flag tells.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub input: Option<usize>,
    /// If they are only a part of it: an axis, and their first position and their end along that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub part: Option<[usize; 3]>,
}

impl Check {
    /// A flag is zeros, or else the number of a check, from 1, and the value that failed it.
    pub fn flag_shape() -> Shape {
        shape![2; i64]
    }

    /// The first of its values that breaks the rule, in an input of this shape.
    fn violation(&self, shape: &Shape, bytes: &[u8]) -> Option<i128> {
        let find = |bytes: &[u8]| self.rule.violation(shape.dtype(), bytes);
        let part = self.part.filter(|it| it[0] < shape.rank() && !shape.is_empty());
        let Some([axis, start, end]) = part else { return find(bytes) };
        let size = shape.dims()[axis].size();
        let step = shape.sizes().skip(axis + 1).product::<usize>() * shape.dtype().size();
        bytes
            .chunks(size * step)
            .find_map(|run| find(run.get(start.min(size) * step..end.min(size) * step)?))
    }

    fn error(&self, value: i128, signature: &Signature) -> Error {
        let input = self.input.map(|at| Escaped(&signature.parameters()[at].name));
        let within = input.map_or_else(String::new, |name| format!(" in input `{name}`"));
        let problem = match self.rule {
            Rule::Index { size, .. } => {
                format!("the index {value}{within} is outside a table of size {size}")
            }
            Rule::Length(most) => format!("the length {value}{within} is not from 0 to {most}"),
            Rule::Divisor => format!("an integer{within} is divided by zero"),
            Rule::Requirement => {
                let (op, problem) = self.op.split_once('\n').unwrap_or_default();
                return Error::Check { op: op.into(), problem: problem.into() };
            }
            Rule::Limit(limit) => {
                return Error::Limit { op: self.op.clone(), size: value as u64, limit };
            }
        };
        Error::Check { op: self.op.clone(), problem }
    }
}

/// Checks the input at `position` among the parameters. One that is on a device is waited for.
pub(super) fn check_input(signature: &Signature, position: usize, given: &Given<'_>) -> Result<()> {
    for check in signature.checks().iter().filter(|check| check.input == Some(position)) {
        let find = |bytes: &[u8]| check.violation(given.shape(), bytes);
        let wrong = match given {
            Given::Host(array) => find(array.bytes()),
            Given::Lent(buffer) => buffer.with_bytes(find)?,
            Given::Moved(buffer) => buffer.with_bytes(find)?,
        };
        wrong.map_or(Ok(()), |value| Err(check.error(value, signature)))?;
    }
    Ok(())
}

/// Waits for the flag of a call, if it has one, and gives the fault that it reports.
#[inline]
pub(super) fn read_flag(signature: &Signature, flag: Option<RawBuffer>) -> Result<()> {
    let Some(flag) = flag else { return Ok(()) };
    let flag = flag.read(&Check::flag_shape())?.to_vec::<i64>()?;
    let Some(index) = (flag[0] as usize).checked_sub(1) else { return Ok(()) };
    Err(signature.checks().get(index).map_or_else(
        || Error::Signature("the program reports a check that it does not list".into()),
        |check| check.error(flag[1].into(), signature),
    ))
}
