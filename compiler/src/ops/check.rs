//! Making a call fail on integers that an op cannot take.

use zmlc_runtime::{DType, Size, internal::Rule};

use super::kinds::Kind;
use crate::{
    Tensor,
    error::Fault,
    intern,
    ir::{Composite, Op},
    trace::{
        node::emit,
        site::{current_op, op},
    },
};

impl Tensor {
    /// The same integers. A call in which one is negative, or is `size` or more, fails with an error that names it.
    ///
    /// Use the result as the indices of [`take`](Tensor::take) and its like, which never fail by themselves.
    ///
    /// ```
    /// use zmlc_compiler::prelude::*;
    ///
    /// let pick = |at: i32| eval(|| Tensor::new([10, 20]).take(0, Tensor::new(at).check_index(2)));
    /// assert_eq!(pick(1)?.item::<i32>()?, 20);
    /// assert!(pick(2).unwrap_err().to_string().ends_with("the index 2 is outside a table of size 2"));
    /// # Ok::<(), zmlc_compiler::Error>(())
    /// ```
    #[track_caller]
    pub fn check_index(self, size: impl Into<Size>) -> Tensor {
        self.check_position(size.into(), false)
    }

    /// Likewise, and a negative one may count from the end.
    #[doc(hidden)]
    #[track_caller]
    pub fn check_position(self, size: Size, from_end: bool) -> Tensor {
        op("check_index", &[self], || match size.fixed() {
            Some(size) => self.marked(Rule::Index { size: size as u64, from_end }),
            None => self.between(
                if from_end { -size } else { 0.into() },
                size - 1,
                format!("an index is outside a table of size {size}"),
            ),
        })
    }

    /// Likewise for lengths, which are from 0 to `most`.
    #[doc(hidden)]
    #[track_caller]
    pub fn check_length(self, most: Size) -> Tensor {
        op("check", &[self], || match most.fixed() {
            Some(most) => self.marked(Rule::Length(most as u64)),
            None => self.between(0.into(), most, format!("a length is not from 0 to {most}")),
        })
    }

    fn between(self, low: Size, high: Size, problem: String) -> Result<Tensor, Fault> {
        Kind::Integer.check(self.dtype())?;
        let wide = self.convert(DType::I64);
        let slack = -(wide.lt(low) | wide.gt(high)).convert(DType::I32);
        let mark = Composite::Check { op: intern::text(problem), rule: Rule::Requirement };
        if !self.shape.is_empty() {
            emit(Op::Composite(mark), &[slack]).result(slack.shape.clone())?;
        }
        Ok(self)
    }

    /// Likewise with any rule.
    #[doc(hidden)]
    #[track_caller]
    pub fn check(self, rule: Rule) -> Tensor {
        op("check", &[self], || self.marked(rule))
    }

    fn marked(self, rule: Rule) -> Result<Tensor, Fault> {
        Kind::Integer.check(self.dtype())?;
        if self.shape.is_empty() {
            return Ok(self);
        }
        let mark = Composite::Check { op: current_op()?, rule };
        emit(Op::Composite(mark), &[self]).result(self.shape.clone())
    }
}
