//! How a program asks whether an op that it can do without is bound.

use zmlc_ffi::{CustomOp, OpError, Out, internal::Bindings};

/// Gives 1 if the op that its attribute [names](Self::key) is, and else 0.
#[derive(Debug)]
pub struct IsBound(Vec<String>);

impl IsBound {
    pub(crate) fn among(bindings: &Bindings) -> IsBound {
        IsBound(bindings.versions().map(|(name, version)| IsBound::key(name, version)).collect())
    }

    /// The attribute that asks for this op.
    pub fn key(name: &str, version: u32) -> String {
        format!("{version} {name}")
    }
}

impl CustomOp for IsBound {
    const NAME: &'static str = "zmlc.is_bound";
    type Inputs<'a> = ();
    type Outputs<'a> = Out<'a, i32>;
    type Attributes = String;

    fn cpu(&self, (): (), mut answer: Out<'_, i32>, key: String) -> Result<(), OpError> {
        answer.fill(self.0.contains(&key).into());
        Ok(())
    }
}
