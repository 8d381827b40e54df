//! Derived weights: checking a [`Plan`], and computing the arguments that it asks for.

mod check;
mod evaluate;
mod pages;
mod schedule;
mod shared;
#[cfg(test)]
mod tests;

use zmlc_kernel_abi::{Argument, Float, Plan, Step};

pub(crate) use self::{check::check, shared::Derived};
use crate::{
    DType, Result, Shape, Signature,
    data::container::{Container, SectionId},
};

/// The checked plan in a section of a file.
pub(crate) fn read(file: &Container, section: SectionId, signature: &Signature) -> Result<Plan> {
    let plan = Plan::decode(&file.section(section)?);
    let plan =
        plan.ok_or_else(|| file.damaged("its plan of derived weights is unreadable".into()))?;
    check(&plan, signature, &file.origin)?;
    Ok(plan)
}

/// The steps whose results the program takes.
fn results(plan: &Plan) -> impl Iterator<Item = usize> {
    plan.arguments.iter().filter_map(|argument| match *argument {
        Argument::Derived(index) => Some(index),
        Argument::Parameter(_) => None,
    })
}

fn shape(step: &Step) -> Shape {
    let dtype = match step.float {
        None => DType::U8,
        Some(Float::F32) => DType::F32,
        Some(Float::F16) => DType::F16,
        Some(Float::BF16) => DType::BF16,
    };
    Shape::new(dtype, step.sizes.iter().copied())
}
