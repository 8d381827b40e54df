//! A softmax along the keys, and what an exporter puts around it against rows that see no key.

use zmlc_runtime::DType;

use super::{
    access::Access,
    reader::{CHAIN, Reader},
};
use crate::ir::{Binary, Compare, Op, Unary};

/// Which rows of weights become zeros instead of NaN.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Guard {
    None,
    /// Those whose scores are all minus infinity.
    Hidden,
    /// All of them, as PyTorch exports it.
    Nan,
}

pub(super) struct Softmax {
    pub scores: Access,
    pub guard: Guard,
}

/// Reads through conversions between f32 and `narrow`, the dtype of the attention's result.
#[derive(Clone, Copy)]
pub(super) struct Rounding<'a> {
    pub reader: &'a Reader<'a>,
    pub narrow: DType,
}

impl Rounding<'_> {
    pub fn unconverted(self, mut access: Access) -> Access {
        for _ in 0..CHAIN {
            let is_float =
                |it: &Access| [DType::F32, self.narrow].contains(&self.reader.dtype(it.value));
            let Some([source]) =
                self.reader.operands(&access, Op::Convert).filter(|[it]| is_float(it))
            else {
                break;
            };
            access = source;
        }
        access
    }

    fn same(self, a: &Access, b: &Access) -> bool {
        self.reader.same(&self.unconverted(a.clone()), &self.unconverted(b.clone()))
    }

    /// Whether it is the greatest of `scores`. Exporters keep that from being less than minus infinity,
    /// or replace it by a number where it is not finite, neither of which changes which weights are NaN.
    fn is_peak(self, access: &Access, scores: &Access) -> bool {
        let (reader, mut peak) = (self.reader, self.unconverted(access.clone()));
        if let Some([test, finite, other]) = reader.operands(&peak, Op::Select)
            && reader.operands(&test, Op::Unary(Unary::IsFinite)).is_some_and(|[it]| it == finite)
            && reader.number(other.value) == Some(0.0)
        {
            peak = finite;
        }
        self.is_maximum(&peak, scores)
    }

    fn is_maximum(self, access: &Access, scores: &Access) -> bool {
        let peak = match self.reader.with_number(access, Binary::Maximum) {
            Some((peak, f64::NEG_INFINITY)) => peak,
            _ => access.clone(),
        };
        let reduced =
            self.reader.reduced(&self.unconverted(peak), Binary::Maximum, f64::NEG_INFINITY);
        reduced.is_some_and(|it| self.same(&it, scores))
    }

    /// The softmax that gives these weights, unless something else needs them too.
    pub fn softmax(self, weights: Access) -> Option<Softmax> {
        let (reader, mut weights, mut test) = (self.reader, self.unconverted(weights), None);
        if let Some([condition, zero, kept]) = reader.operands(&weights, Op::Select) {
            (reader.number(zero.value)? == 0.0 && reader.uses(weights.value) == 1).then_some(())?;
            (weights, test) = (kept, Some(condition));
        }
        let (uses, quotient) = (reader.uses(weights.value), self.unconverted(weights.clone()));
        let (power, total) = self.quotient(&quotient)?;
        let summed = reader.reduced(&self.unconverted(total), Binary::Add, 0.0)?;
        self.same(&summed, &power).then_some(())?;
        let [shifted] = reader.operands(&self.unconverted(power), Op::Unary(Unary::Exp))?;
        let [scores, peak] = reader.binary(&shifted, Binary::Subtract)?;
        self.is_peak(&peak, &scores).then_some(())?;

        let is_nan = |test: &Access| {
            let operands = reader.operands(test, Op::Compare(Compare::Ne));
            operands.is_some_and(|[a, b]| a == weights && b == weights)
        };
        let is_hidden = |test: &Access| {
            reader.operands(test, Op::Compare(Compare::Eq)).is_some_and(|[peak, least]| {
                reader.number(least.value) == Some(f64::NEG_INFINITY)
                    && self.is_maximum(&peak, &scores)
            })
        };
        let guard = match test {
            None if uses == 1 => Guard::None,
            Some(test) if uses == 3 && is_nan(&test) => Guard::Nan,
            Some(test) if uses == 1 && is_hidden(&test) => Guard::Hidden,
            _ => return None,
        };
        Some(Softmax { scores, guard })
    }

    /// The dividend and the divisor.
    fn quotient(self, access: &Access) -> Option<(Access, Access)> {
        let reader = self.reader;
        if let Some([a, b]) = reader.binary(access, Binary::Divide) {
            return Some((a, b));
        }
        let [a, b] = reader.binary(access, Binary::Multiply)?;
        [(&a, &b), (&b, &a)].into_iter().find_map(|(dividend, reciprocal)| {
            let [one, divisor] = reader.binary(reciprocal, Binary::Divide)?;
            (reader.number(one.value)? == 1.0).then(|| (dividend.clone(), divisor))
        })
    }
}
