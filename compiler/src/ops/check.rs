//! Making a call fail on integers that an op cannot take.

use zmlc_runtime::internal::Rule;

use super::kinds::Kind;
use crate::{
    Tensor,
    error::Fault,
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
    pub fn check_index(self, size: usize) -> Tensor {
        op("check_index", &[self], || {
            self.marked(Rule::Index { size: size as u64, from_end: false })
        })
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
